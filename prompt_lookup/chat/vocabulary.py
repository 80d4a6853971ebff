"""Build a folder's tokenizer as transformers does, from whichever files the folder has."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from prompt_lookup.chat.codecs import SentencePiece, byte_alphabet
from prompt_lookup.core.errors import InputError
from prompt_lookup.system.files import matching, read_json

Settings = dict[str, Any]

# Tekken's pattern for splitting text into words. Some of Mistral's tokenizer.json files wrongly
# have GPT-4's pattern.
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_CONTROLS = (  # older files do not list them
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> Settings:
    """Read the tokenizer's settings.

    The legacy special_tokens_map.json overrides only a legacy config.
    """
    config = read_json(folder / "tokenizer_config.json")
    older = read_json(folder / "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(settings: Settings) -> dict[str, str]:
    """Return bos_token and the other named tokens, which a template may use."""
    extra = settings.get("extra_special_tokens")
    return {
        key: _name(value)
        for key, value in (settings | (extra if isinstance(extra, dict) else {})).items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _name(token: str | Settings) -> str:
    return token["content"] if isinstance(token, dict) else token


def _special_names(settings: Settings) -> list[str]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    listed = extra if isinstance(extra, list) else []
    return [name for name in (*named_tokens(settings).values(), *map(_name, listed)) if name]


def added_tokens(folder: Path, settings: Settings) -> dict[int, AddedToken]:
    """Return the added tokens that the settings list, by id."""
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        special = _special_names(settings)
        listed = {
            i: {"content": name, "special": name in special, "normalized": name not in special}
            for name, i in read_json(folder / "added_tokens.json").items()
        }
    return {
        int(i): AddedToken(token["content"], **{k: token[k] for k in _FLAGS if k in token})
        for i, token in listed.items()
    }


def read_pieces(path: Path | None) -> SentencePiece | None:
    """Read a SentencePiece model, or return None.

    Llama 3 uses the same file name for another format.
    """
    with suppress(RuntimeError, OSError):
        return SentencePiece(path) if path else None
    return None


def build(folder: Path, settings: Settings, pieces: SentencePiece | None, family: str) -> Tokenizer:
    # For other families, transformers ignores this class and its settings.
    llama = family == "llama" and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if (folder / "tokenizer.json").exists():
        model = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if llama and model.token_to_id("<0x0A>") is not None:
            _space_like_llama(model, settings)  # that class takes only the vocabulary from the file
    elif pieces:
        model = _from_pieces(pieces, settings, llama)
    elif (folder / "tekken.json").exists():
        model = _from_tekken(read_json(folder / "tekken.json"))
    elif found := matching(folder, "tokenizer.model*", "vocab.json"):
        raise InputError(
            f"{found[0]} is damaged or is not a SentencePiece model, and there is no "
            "tokenizer.json beside it; copy that in from the model's Hugging Face or MLX version"
        )
    else:
        raise InputError(
            f"{folder} has no tokenizer.model, tokenizer.json or tekken.json; copy one in from "
            "the model's Hugging Face or MLX version"
        )
    if model.token_to_id("[INST]") == 3 and model.token_to_id("Ġthe"):
        _split_like_tekken(model, _TEKKEN_WORDS)

    listed = sorted(added_tokens(folder, settings).items())
    model.add_tokens([token for _, token in listed])
    known = {token.content for token in model.get_added_tokens_decoder().values()}
    model.add_special_tokens([name for name in _special_names(settings) if name not in known])
    return model


def _merges(vocabulary: Mapping[str, int], rank: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return every way to merge two tokens into a third, ordered by the rank of the result."""
    return [
        pair
        for token in sorted(rank, key=rank.__getitem__)
        for pair in sorted(
            ((token[:i], token[i:]) for i in range(1, len(token)) if token[:i] in rank),
            key=lambda pair: vocabulary[pair[0]],
        )
        if pair[1] in rank
    ]


def _from_pieces(pieces: SentencePiece, settings: Settings, llama: bool) -> Tokenizer:
    vocabulary = pieces.vocabulary
    source = pieces.model
    rank = {
        piece: i if llama else (-source.get_score(i), -len(piece))
        for piece, i in vocabulary.items()
        if i not in pieces.controls
    }
    bpe = models.BPE(vocabulary, _merges(vocabulary, rank), fuse_unk=True, byte_fallback=True)
    model = Tokenizer(bpe)
    model.add_special_tokens([source.id_to_piece(source.unk_id()), *pieces.controls.values()])
    spaced = source.encode("a", out_type=str)[0].startswith("▁")
    own = {"add_prefix_space": spaced, "legacy": settings.get("legacy") is not False}
    _space_like_llama(model, settings if llama else own)
    if spaced and not llama:  # SentencePiece adds its space even before another space
        model.normalizer = normalizers.Replace(Regex(r"\A[ ▁]"), "▁▁")
    bos = named_tokens(settings).get("bos_token", "<s>")
    if settings.get("add_bos_token") and bos in vocabulary:
        model.add_special_tokens([bos])
        opening = [(bos, vocabulary[bos])]
        model.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=opening)
    return model


def _space_like_llama(model: Tokenizer, settings: Settings) -> None:
    """Add a space before the text, and with `legacy` also after each added token."""
    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    model.normalizer = None
    model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    model.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)


def _from_tekken(tekken: Settings) -> Tokenizer:
    config = tekken["config"]
    letters = byte_alphabet()
    n_controls = config["default_num_special_tokens"]
    listed = sorted(tekken.get("special_tokens") or [], key=lambda token: token["rank"])
    controls = [token["token_str"] for token in listed] or _TEKKEN_CONTROLS.split()
    controls += [f"<SPECIAL_{i}>" for i in range(len(controls), n_controls)]
    rank = {  # the file lists more tokens than the model uses
        "".join([letters[b] for b in base64.b64decode(token["token_bytes"])]): n_controls + i
        for i, token in enumerate(tekken["vocab"][: config["default_vocab_size"] - n_controls])
    }
    vocabulary = {name: i for i, name in enumerate(controls)} | rank
    model = Tokenizer(models.BPE(vocabulary, _merges(vocabulary, rank), ignore_merges=True))
    model.add_special_tokens(controls)
    _split_like_tekken(model, config["pattern"])
    bos = [("<s>", vocabulary["<s>"])]
    model.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return model


def _split_like_tekken(model: Tokenizer, pattern: str) -> None:
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    model.decoder = decoders.ByteLevel()
