"""Earlier replies as a source, and the file that keeps them."""

import json
import random
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest

from fakes import Scripted, engine_for, finish, reciting
from folders import ROOT, V1, V2
from prompt_lookup import AutoDrafter, InputError, PromptLookupDecoder, Tokenizer, load_memory
from prompt_lookup.drafters import memory as memory_module
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.drafters.stored import memory as remembered
from prompt_lookup.engine.request import Request

REPLY = list(range(10, 70))


def passes(memory, prompt=(1,), reply=REPLY):
    model = reciting(prompt, reply, vocab=1000)
    decoder = PromptLookupDecoder(model, AutoDrafter(7, memory=memory))
    steps = list(decoder.steps(list(prompt), len(reply)))
    assert [token for step in steps for token in step.tokens] == reply
    return len(steps)


def test_a_reply_is_copied_by_the_next_drafter_only_if_they_share_a_memory():
    memory = Memory()
    assert passes(memory) > 30 and passes(memory, [2, 3]) < 12
    assert passes(None) > 30


def test_the_memory_is_bounded_and_may_be_cut_under_a_running_reply(monkeypatch):
    monkeypatch.setattr(memory_module, "MOST_TOKENS", 200)
    memory = Memory()
    passes(memory)
    decoder = PromptLookupDecoder(reciting([1], REPLY), AutoDrafter(3, memory=memory))
    running = decoder.generate([1], 60)
    tokens = [next(running) for _ in range(20)]
    for start in range(100, 900, 100):
        passes(memory, reply=list(range(start, start + 60)))
        assert len(memory.replies.tokens) <= 200
    assert tokens + list(running) == REPLY
    assert passes(memory, reply=list(range(800, 860))) < 12


def test_a_prediction_leaves_no_trace_for_other_requests(tokenizer):
    memory, model = Memory(), Scripted(lambda seen: 100 + len(seen), vocab=1000)
    engine = engine_for(model, tokenizer, lambda: AutoDrafter(7, memory=memory), 2, 10**9)
    engine.submit(Request([1], 30, prediction=[101, 102, 777, 778]), on_piece=(pieces := []).append)
    finish(engine)
    memory.file()
    assert any(777 in piece.step.draft.tokens for piece in pieces if piece.step)
    assert not memory.replies.tokens and not memory.followers.entries


@pytest.fixture
def saved(tmp_path, tokenizer):
    passes(memory := load_memory(tokenizer, path := tmp_path / "new" / "memory"))
    memory.save()
    return path


def test_the_file_is_private_and_holds_all_that_was_learnt(tmp_path, tokenizer):
    passes(memory := load_memory(tokenizer, path := tmp_path / "memory"))
    assert not path.exists()
    memory.save()
    again = load_memory(tokenizer, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and list(tmp_path.iterdir()) == [path]
    assert again.replies.tokens == memory.replies.tokens
    assert list(again.followers.entries) == list(memory.followers.entries)
    for context, entry in memory.followers.entries.items():
        assert again.followers.entries[context].probs == pytest.approx(entry.probs)
    assert passes(again) < 12


def test_a_file_of_format_1_opens(tmp_path):
    """The test writes the file as the format is documented. Every later release must open it."""
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(V1))
    names = "\0".join(map(pieces.id_to_piece, range(32000)))
    np.savez(
        path := tmp_path / "memory.npz",
        format="mlx-prompt-lookup memory",
        version=1,
        vocabulary=sha256(names.encode()).hexdigest(),
        replies=np.array([*REPLY, -1], "i4"),
        contexts=np.array([[5, -1, -1], [5, -2, -1]], "i4"),
        rows=np.array([3, 1], "i4"),
        followers=np.array([[7, 8] + [-1] * 6] * 2, "i4"),
        chances=np.array([[0.5, 0.25] + [0] * 6] * 2, "f4"),
    )
    memory = load_memory(Tokenizer(V1), path)
    found = {key: (entry.rows, entry.probs) for key, entry in memory.followers.entries.items()}
    assert found == {(5,): (3, {7: 0.5, 8: 0.25}), (5, -2): (1, {7: 0.5, 8: 0.25})}
    assert passes(memory) < 12


def test_writers_at_once_lose_nothing_and_save_nothing_twice(saved, tokenizer):
    replies = [list(range(start, start + 30)) for start in range(100, 900, 100)]
    memories = [load_memory(tokenizer, saved) for _ in replies]
    for memory, reply in zip(memories, replies, strict=True):
        passes(memory, reply=reply)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda memory: (memory.save(), memory.save()), memories))
    merged = load_memory(tokenizer, saved)
    assert sorted(t for t in merged.replies.tokens if t > 1) == sum(replies, REPLY)
    assert all((reply[5],) in merged.followers.entries for reply in replies)


def test_the_file_is_bounded_and_keeps_the_newest(saved, tokenizer, monkeypatch):
    monkeypatch.setattr(remembered, "MOST_TOKENS", 100)
    monkeypatch.setattr(remembered, "MOST_CONTEXTS", 50)
    passes(memory := load_memory(tokenizer, saved), reply=list(range(200, 260)))
    memory.save()
    again = load_memory(tokenizer, saved)
    assert (len(again.replies.tokens), len(again.followers.entries)) == (100, 50)
    assert again.replies.tokens[-2] == 259


def test_damage_is_named_and_left_alone_or_makes_no_difference(saved, tokenizer):
    """Explore a --remember file that is truncated, replaced, or has one random bit flipped."""
    whole, rng = saved.read_bytes(), random.Random(0)
    right = load_memory(tokenizer, saved)
    versions = [whole[:cut] for cut in (1, 100, len(whole) // 2, len(whole) - 1)] + [b"my notes"]
    for at in rng.sample(range(len(whole)), 30):
        versions.append(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
    for data in versions:
        saved.write_bytes(data)
        try:
            memory = load_memory(tokenizer, saved)
        except InputError as error:
            assert str(saved) in str(error) and "left as it is" in str(error)
        else:
            assert memory.replies.tokens == right.replies.tokens
            assert memory.followers.entries == right.followers.entries
        assert saved.read_bytes() == data


def test_another_tokenizer_s_file_or_a_newer_one_is_refused(saved, tokenizer):
    assert Tokenizer(V2).vocabulary == tokenizer.vocabulary
    with pytest.raises(InputError, match="another tokenizer"):
        load_memory(Tokenizer(V1), saved)
    arrays = dict(np.load(saved)) | {"version": 2}
    with saved.open("wb") as file:
        np.savez(file, **arrays)
    with pytest.raises(InputError, match="newer release"):
        load_memory(tokenizer, saved)


def test_a_file_that_is_damaged_meanwhile_is_not_overwritten(saved, tokenizer):
    passes(memory := load_memory(tokenizer, saved))
    saved.write_text("my notes")
    with pytest.raises(InputError, match="left as it is"):
        memory.save()
    assert saved.read_text() == "my notes"


def test_the_flag_saves_passes_in_the_next_run_and_changes_no_token(ask, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "memory")
    flags = "--prompt", "Hi", "--n-draft", 7, "-m", 40, "--temp", 1, "--seed", 1
    first, second = (ask(*flags, "--remember", link) for _ in range(2))
    assert first["tokens"] == second["tokens"] and second["passes"] < 10 < first["passes"]
    assert ask(*flags)["passes"] == first["passes"] and link.is_symlink()


def test_the_flag_is_refused_where_it_cannot_work(refused, mistral, tmp_path):
    flags = "main", "--model", mistral, "--prompt", "Hi", "--remember"
    (tmp_path / "file").write_text("x")
    assert "regular file" in refused(*flags, tmp_path)
    assert "cannot write" in refused(*flags, tmp_path / "file" / "memory")
    assert "auto" in refused(*flags, tmp_path / "memory", "--drafter", "lookup")


@pytest.mark.slow
def test_a_chat_that_is_terminated_saves_its_last_reply(mistral, tokenizer, tmp_path):
    flags = "--model", mistral, "--chat", "--json", "-m", "9", "--remember", tmp_path / "memory"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, ROOT / "main.py", *flags], **pipes) as chat:
        chat.stdin.write(b"Hi\nAgain\n")
        chat.stdin.flush()
        *_, last = (json.loads(chat.stdout.readline()) for _ in range(2))
        chat.terminate()
        assert chat.wait(30) == 128 + signal.SIGTERM
    assert load_memory(tokenizer, tmp_path / "memory").replies.tokens[-10:-1] == last["tokens"]


def test_replay_remembers_earlier_conversations_and_never_the_reply_itself(command, tmp_path):
    def replayed(names, *flags):
        lines = [{"conversation": name, "prompt_ids": [1], "tokens": REPLY} for name in names]
        (path := tmp_path / "replies").write_text("\n".join(map(json.dumps, lines)))
        result = command("bench", "replay", path, "--n-draft", 7, "--json", "--per-prompt", *flags)
        return json.loads(result.out)

    def copied(*arguments):
        return [prompt["passes"] < 12 for prompt in replayed(*arguments)["prompts"]]

    assert copied("ab") == [False, False]
    assert copied("ab", "--remember") == [False, True]
    assert copied("aba", "--remember") == [False, True, True]
    free, charged = replayed("a"), replayed("a", "--pass-ms", 0.001)
    assert charged["modelled_speedup"] < free["modelled_speedup"] / 2


def test_replay_gives_a_conversation_s_turns_one_drafter():
    from benchmarks.replay import Recording, read_curves, replay

    made = []
    replies = [Recording([1], REPLY, conversation=name) for name in ("a", "b", "a", None, None)]
    replay(replies, lambda: made.append(AutoDrafter(1)) or made[-1], read_curves()["flat"])
    assert len(made) == 4


def test_conversations_are_rebuilt_from_their_sources(command, tmp_path):
    def rebuilt(kind, path):
        lines = command("bench", "conversations", kind, path).out.splitlines()
        decode = Tokenizer(V1).decode
        return [(decode(x["prompt_ids"]), decode(x["tokens"])) for x in map(json.loads, lines)]

    calls = [("a b c", "one", 3), ("a b", "two", 2), ("a", "one", 1)]
    lines = [dict(zip(("input", "output", "timestamp"), call, strict=True)) for call in calls]
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, lines)))
    first = "[INST] a [/INST]"
    assert rebuilt("coding", tmp_path) == [
        (first, "one"),
        (f"{first} one [INST]  b [/INST]", "two"),
    ]

    call = {"function": {"name": "f", "arguments": '{"x":1}'}}
    said = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    said.append({"role": "assistant", "content": None, "tool_calls": [call]})
    runs = [{"task_id": 0, "trial": trial, "traj": said} for trial in (0, 1)]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    reply = '[{"name": "f", "arguments": {"x": 1}}]'
    assert rebuilt("tools", tmp_path / "runs.json") == [("[INST] s\n\nu [/INST]", reply)]
