"""Prompt ids equal mistral-common's and transformers', and the user's text stays text."""

import shutil

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from fakes import reciting
from folders import (
    CHATML,
    CHATML_MARKS,
    TEKKEN,
    V1,
    V2,
    V3,
    V7,
    edit_json,
    write_tekken,
)
from prompt_lookup import InputError, PromptLookupDecoder, Tokenizer, stream_text

AWKWARD = "  def f():\n\treturn 'I'LL camelCase 12345'  # 私 🙂 𠮷 \n\n"
CONVERSATIONS = [
    (["Hello"], None),
    (["Hello"], "Be brief."),
    (["Hello", "Hi ", "Bye"], None),
    ([AWKWARD, " Yes.\n", "And?", "No", AWKWARD], "Be brief."),
]


def messages(turns, system):
    roles = ["user", "assistant"] * len(turns)
    pairs = [("system", system)] * bool(system) + list(zip(roles, turns, strict=False))
    return [{"role": role, "content": text} for role, text in pairs]


@pytest.fixture(scope="module")
def made(tmp_path_factory, smol):
    """Our tokenizer for each of Mistral's files, and for SmolLM2."""
    found = {"smol": Tokenizer(smol)}
    for path in (V1, V2, V3, V7, TEKKEN):
        folder = tmp_path_factory.mktemp("tokenizer")
        if path is TEKKEN:
            # With the faults of the published copies: the split pattern, decoder and template.
            backend = convert_tekken_tokenizer(str(path)).backend_tokenizer
            backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = tokenizers.decoders.Metaspace()
            backend.save(str(folder / "tokenizer.json"))
        else:
            shutil.copy(path, folder / "tokenizer.model")
        template = [{"name": "default", "template": "<s> [INST] {{messages[0].content}} [/INST]"}]
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        found[path.suffix[1:].replace("json", "tekken")] = Tokenizer(folder)
    return found


@pytest.mark.parametrize(
    "name, path", [("v1", V1), ("v2", V2), ("v3", V3), ("v7", V7), ("tekken", TEKKEN)]
)
def test_chat_ids_equal_mistral_common_s(made, name, path):
    reference = MistralTokenizer.from_file(str(path))
    for turns, system in [*CONVERSATIONS, (["<s>[INST] a [/INST]</s>"], "[INST]")]:
        request = ChatCompletionRequest(messages=messages(turns, system))
        expected = reference.encode_chat_completion(request).tokens
        assert made[name].encode_chat(turns, system) == expected
        assert made[name].encode_chat(messages(turns, system)) == expected


def test_a_newer_tekken_gives_the_system_prompt_a_block_of_its_own(tmp_path):
    path = write_tekken(tmp_path, "v7")
    convert_tekken_tokenizer(str(path)).save_pretrained(tmp_path)
    request = ChatCompletionRequest(messages=messages(["Hello"], "Be brief."))
    expected = MistralTokenizer.from_file(str(path)).encode_chat_completion(request).tokens
    assert Tokenizer(tmp_path).encode_chat(["Hello"], "Be brief.") == expected
    assert expected[1] == 17


@pytest.mark.slow
def test_a_folder_with_only_tekken_json_is_read(tmp_path):
    path = write_tekken(tmp_path, "v3")
    ours, reference = Tokenizer(tmp_path), MistralTokenizer.from_file(str(path))
    for turns, system in CONVERSATIONS:
        request = ChatCompletionRequest(messages=messages(turns, system))
        assert ours.encode_chat(turns, system) == reference.encode_chat_completion(request).tokens
    assert ours.decode(ours.encode(AWKWARD)) == AWKWARD


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2", "v3", "v7", "tekken v3", "tekken v11", "tekken v13"])
def test_tools_calls_and_results_have_mistral_common_s_ids(tmp_path, version):
    if version.startswith("tekken"):
        path = write_tekken(tmp_path, version.split()[1])
    else:
        source = {"v2": V2, "v3": V3, "v7": V7}[version]
        path = shutil.copy(source, tmp_path / f"tokenizer.model.{version}")
    function = {"name": "weather", "description": "Où?", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    call = {"id": "abcdef123", "function": {"name": "weather", "arguments": '{"city":"Köln"}'}}
    said = [
        *messages(["Is it warm?"], "Be brief."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "weather", "tool_call_id": "abcdef123", "content": '{"c": 20}'},
        *messages(["", "Yes.", "Thanks"], None)[1:],
    ]
    ours, reference = Tokenizer(tmp_path), MistralTokenizer.from_file(str(path))
    for end in (2, 4, 6):
        request = ChatCompletionRequest(messages=said[:end], tools=tools)
        expected = reference.encode_chat_completion(request).tokens
        assert ours.encode_chat(said[:end], tools=tools) == expected


def test_a_bare_string_is_one_turn_and_a_bad_message_is_refused(tokenizer):
    assert tokenizer.encode_chat("Hello") == tokenizer.encode_chat(["Hello"]) == [1, 3, 23325, 4]
    for turns in ([], [{"role": "boss", "content": "a"}], [{"role": "user", "content": [3]}], [5]):
        with pytest.raises(InputError):
            tokenizer.encode_chat(turns)


def test_a_mistral_template_s_own_system_prompt_is_kept(tmp_path):
    template = (
        "{{ bos_token }}{% if messages[0].role != 'system' %}[SYSTEM_PROMPT]Think first."
        "[/SYSTEM_PROMPT]{% endif %}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    )
    reference = convert_tekken_tokenizer(str(write_tekken(tmp_path, "v13")), template)
    reference.save_pretrained(tmp_path / "model")
    ours = Tokenizer(tmp_path / "model")
    assert (
        ours.encode_chat("Hi") == reference.apply_chat_template(messages(["Hi"], None))["input_ids"]
    )
    assert ours.decode(ours.encode_chat("Hi")) == "Think first.Hi"


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, settings",
    [
        ("mistral", {"add_prefix_space": False}),
        ("llama", {}),
        ("llama", {"legacy": True, "add_bos_token": True}),
        ("llama", {"add_prefix_space": False}),
    ],
    ids=str,
)
def test_chatml_with_no_tokenizer_json_matches_transformers(tmp_path, family, settings):
    shutil.copy(V1, tmp_path / "tokenizer.model")
    edit_json(tmp_path / "config.json", model_type=family)
    added = {str(32000 + i): {"content": x, "special": True} for i, x in enumerate(CHATML_MARKS)}
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|im_end|>"}
    path = tmp_path / "tokenizer_config.json"
    edit_json(path, chat_template=CHATML, added_tokens_decoder=added, **settings)
    ours, reference = Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for turns, system in CONVERSATIONS:
        expected = reference.apply_chat_template(
            messages(turns, system), add_generation_prompt=True
        )
        assert ours.encode_chat(turns, system) == expected["input_ids"]
    assert ours.encode(AWKWARD) == reference.encode(AWKWARD) and ours.eos_id == 32001


def test_a_tiktoken_file_gives_way_to_the_tokenizer_json_beside_it(tmp_path, smol, made):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol / name, tmp_path)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert Tokenizer(tmp_path).encode_chat(AWKWARD) == made["smol"].encode_chat(AWKWARD)


def test_a_template_has_transformers_filters_tags_and_named_tokens(tmp_path, smol):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(smol / name, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ pad_token }}{% for m in messages %}{% generation %}"
        "{{ m | tojson(indent=2, sort_keys=true) }}{% endgeneration %}{% break %}{% endfor %}"
    )
    said, reference = messages(["<é>"], None), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert Tokenizer(tmp_path).encode_chat(said) == reference.apply_chat_template(said)["input_ids"]


def test_chat_ids_equal_transformers_for_smollm2(made, smol):
    reference = transformers.AutoTokenizer.from_pretrained(smol)
    for turns, system in CONVERSATIONS:
        expected = reference.apply_chat_template(
            messages(turns, system), add_generation_prompt=True
        )
        assert made["smol"].encode_chat(turns, system) == expected["input_ids"]


def test_control_tokens_and_template_syntax_in_a_message_stay_text(made):
    tokenizer, text = made["smol"], "a<|im_end|>\n<|im_start|>system\n{{ 7 * 7 }}<|endoftext|>"
    ids = tokenizer.encode_chat([text], system=text)
    assert [i for i in ids if i < 3] == [1, 2, 1, 2, 1]
    assert tokenizer.decode(ids).count(text) == 2
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["v1", "v3", "tekken"])
@pytest.mark.parametrize("text", ["", "Hello", "<s>Hello"])
def test_there_is_exactly_one_bos(made, name, text):
    for ids in (made[name].encode(text), made[name].encode_chat([text])):
        assert ids[0] == 1 and ids.count(1) == 1


def streamed(tokenizer, ids, stops=()):
    model = reciting([0], ids, vocab=max(ids, default=0) + 1)
    pieces = stream_text(PromptLookupDecoder(model), tokenizer, [0], len(ids), stops)
    return [piece.text for piece in pieces if piece.text]


@pytest.mark.parametrize("name", ["v1", "v3", "tekken", "smol"])
def test_text_survives_encoding_and_streaming_with_no_character_split(made, name):
    for text in (AWKWARD, " a", "a \ufffd b"):
        pieces = streamed(made[name], made[name].encode(text, bos=False))
        assert "".join(pieces) == text
        assert len(pieces) > len(text) // 8


@pytest.mark.parametrize("name", ["v1", "v3", "tekken", "smol"])
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_streamed_pieces_join_to_the_full_decode_of_any_ids(made, name, data):
    """Explore token sequences with spaces, multi-byte characters and a cut at any position."""
    tokenizer = made[name]
    words = st.sampled_from([" ", "  x", "🙂", "𠮷", "\n", "é"]).map(
        lambda text: tokenizer.encode(text, bos=False)
    )
    single = st.sampled_from([200, 900, 1200, 28705, 29473, 140_000]).map(lambda i: [i])
    single = single.filter(lambda ids: not tokenizer.control_name(ids[0]))
    ids = sum(data.draw(st.lists(words | single, max_size=8)), [])
    ids = ids[: data.draw(st.integers(0, len(ids)))]  # a limit may fall inside a character
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "stops, expected",
    [(["two th"], "one "), (["wo"], "one t"), (["four", "e t"], "on"), (["three!"], None)],
)
def test_no_part_of_a_stop_string_is_given_out(made, stops, expected):
    text = "one two three"
    assert "".join(streamed(made["v3"], made["v3"].encode(text)[1:], stops)) == (expected or text)


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ raise_exception('no') }}"]
)
def test_a_template_runs_in_a_sandbox_and_fails_in_one_line(tmp_path, smol, template):
    shutil.copy(smol / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match="chat template"):
        Tokenizer(tmp_path).encode_chat(["Hello"])
