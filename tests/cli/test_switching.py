"""What someone who comes from mlx-lm expects: its flags, adapters, batches and editors' routes."""

import json
import logging
import time

import httpx2 as httpx
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import prompt_lookup as pl
from dialects import DIALECTS, Actor, Dialect, tokenizer_for
from families import write_folder
from prompt_lookup.cli import flags
from servers import HELLO, serving

MARKS = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_sep|>"
CODER = Dialect(MARKS, DIALECTS["smollm3"].template, "", None)


def write_adapter(folder, model, layer="model.layers.1.self_attn.v_proj", seed=0, kind="lora"):
    theirs = dict(mlx_lm.utils.load_model(model)[0].named_modules())
    n_outputs, n_inputs = theirs[layer].weight.shape
    mx.random.seed(seed)
    weights = {
        "lora_a": mx.random.normal((n_inputs, 3)),
        "lora_b": mx.random.normal((3, n_outputs)),
    }
    weights |= {"m": mx.ones(n_outputs)} if kind == "dora" else {}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters"), {f"{layer}.{k}": x for k, x in weights.items()})
    lora = {"rank": 3, "scale": 2.0, "dropout": 0.5, "keys": [layer.split(".", 3)[-1]]}
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["kernels", "pure-mlx", "dora", "mlx-lm"])
def test_an_adapter_gives_mlx_lm_s_logits(way, mistral, tmp_path):
    folder = write_folder(tmp_path / "model", "gemma2") if way == "mlx-lm" else mistral
    adapter = write_adapter(tmp_path / "lora", folder, kind="dora" if way == "dora" else "lora")
    theirs, ids = mlx_lm.utils.load_model(folder)[0], [1, 5, 9, 4]
    bare = theirs(mx.array([ids]))[0]
    wanted = mlx_lm.utils.load_adapters(theirs, adapter).eval()(mx.array([ids]))[0]
    model, _ = pl.load(folder, pure_mlx=way == "pure-mlx", adapter_path=adapter)
    assert np.allclose(model(ids, model.make_cache()), wanted, atol=2e-3)
    assert not np.allclose(bare, wanted, atol=2e-2)


def test_a_stored_prompt_never_serves_another_adapter(ask, mistral, tmp_path):
    given = "--prompt", "one two " * 200, "--prompt-cache", tmp_path / "cache", "--adapter-path"
    adapter = write_adapter(tmp_path / "lora", mistral)
    assert [ask(*given, adapter)["cached_tokens"] > 0 for _ in range(2)] == [False, True]
    assert not ask(*given, write_adapter(adapter, mistral, seed=1), "--model", f"{mistral}/")[
        "cached_tokens"
    ]


def test_a_bad_adapter_gets_one_line(refused, mistral, tmp_path):
    given = "main", "--model", mistral, "-p", "Hi", "--adapter-path", tmp_path / "lora"
    assert "no adapter_config.json" in refused(*given)
    other = write_folder(tmp_path / "other", "gemma2", hidden_size=96)
    adapter = write_adapter(tmp_path / "lora", other)
    assert "does not fit" in refused(*given)
    (adapter / "adapters.safetensors").write_bytes(b"damaged")
    assert "cannot read the adapter" in refused(*given)


def test_mlx_lm_s_flags_are_taken_or_answered(refused):
    given = flags.parse(["-p", "Hi", "--system-prompt", "Be kind.", "--num-draft-tokens", "2"])
    assert (given.prompt, given.system, given.n_draft) == ("Hi", "Be kind.", 2)
    assert "use --raw" in refused("main", "-p", "Hi", "--ignore-chat-template")
    assert "is not supported" in refused("main", "-p", "Hi", "--kv-bits=4")


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    tokenizer = tokenizer_for(DIALECTS["qwen-xml"], tmp_path / "model")
    actor = Actor(tokenizer, "Hm.\n</think>\n\nFour.")
    monkeypatch.setattr(pl, "load", lambda *_: (actor, tokenizer))
    return actor


def test_thinking_the_template_s_variables_and_a_begun_reply(thinker, command):
    def ask(*more):
        return json.loads(command("main", "-p", "2+2", "--json", "--no-prior", *more).out)

    result = ask("--chat-template-config", '{"reasoning_effort": "medium"}')
    assert (result["thought"], result["answer"], result["text"]) == ("Hm.", "Four.", thinker.line)
    assert thinker.prompt.startswith("medium")
    thinker.line = " four."
    assert not ask("--no-thinking")["thought"] and thinker.prompt.endswith("</think>\n\n")
    assert ask("--prefill-response", "It is")["answer"] == " four."
    assert thinker.prompt.endswith("</think>\n\nIt is")


def test_one_call_from_a_name_to_text(mistral, ask):
    assert pl.generate(mistral, "Hello", max_tokens=12) == ask("-p", "Hello")["text"]
    with pytest.raises(pl.InputError, match="empty"):
        pl.generate(mistral, "")


def test_a_batch_takes_an_instruction_labels_and_openai_s_lines(thinker, command):
    parts = [{"type": "text", "text": "Thanks"}]
    body = {"model": "x", "messages": [{"role": "user", "content": parts}], "stream": False}
    lines = [
        {"prompt": "Thanks", "model": "x", "custom_id": "a", "metadata": {"row": 1}},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": body},
    ]
    given = "--batch", "-", "--prompt", "Is it kind?", "--no-prior", "--parallel", 1
    ran = command("main", *given, stdin="\n".join(map(json.dumps, lines)).encode())
    a, b = map(json.loads, ran.out.splitlines())
    assert a["prompt_ids"] == b["prompt_ids"] and "Thanks\n\nIs it kind?" in thinker.prompt
    assert (a["custom_id"], a["metadata"], b["custom_id"]) == ("a", {"row": 1}, "b")
    assert b["response"]["body"]["choices"][0]["message"]["content"] == "Four."


@pytest.mark.slow
def test_a_batch_resumes_from_wherever_its_output_was_cut(command, mistral, tmp_path):
    data = b'{"prompt": "a"}\n\nnot JSON\n{"prompt": "b"}\n{"prompt": "c"}\n'
    (requests := tmp_path / "in.jsonl").write_bytes(data)
    output = tmp_path / "out.jsonl"
    given = "main", "--model", mistral, "-m", 3, "--output", output, "--batch"
    ran = command(*given, requests)
    assert (ran.code, ran.out) == (1, "") and "4 of 4" in ran.err
    whole = output.read_bytes()
    for cut in (0, 4, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 9, len(whole)):
        output.write_bytes(whole[:cut])
        assert command(*given, "-" if cut % 2 else requests, stdin=data).code == 1
        now = output.read_bytes()
        kept = whole[: whole.rfind(b"\n", 0, cut) + 1].splitlines(keepends=True)
        assert now.startswith(b"".join(line for line in kept if b'"error"' not in line))
        assert sorted(json.loads(line)["line"] for line in now.splitlines()) == [1, 3, 4, 5]


def test_a_batch_does_not_resume_another_job_s_output(command, refused, mistral, tmp_path):
    data = b'{"prompt": "a"}\n{"prompt": "c"}\n'
    (requests := tmp_path / "in.jsonl").write_bytes(data)
    output = tmp_path / "out.jsonl"
    given = "main", "--model", mistral, "-m", 1, "--output", output, "--batch"
    command(*given, requests)
    results = output.read_bytes()
    assert "another input" in refused(*given, requests, "--prompt", "Shorten it.")
    assert "another input" in refused(*given, "-", stdin=data.replace(b'"c"', b'"d"'))
    assert output.read_bytes() == results
    output.write_text("my notes")
    assert "other than results" in refused(*given, requests) and output.read_text() == "my notes"


def post(client, path, **options):
    return httpx.post(str(client.base_url.join(path)), trust_env=False, verify=False, **options)


def test_editors_get_their_completions(tmp_path):
    tokenizer = tokenizer_for(CODER, tmp_path)
    actor = Actor(tokenizer, "1\n    y = 2\nz = 3")
    body = {"input_prefix": "if a:\n", "prompt": "    x = ", "input_suffix": "\nend", "n_indent": 4}
    body |= {"input_extra": [{"filename": "b.py", "text": "EXTRA", "time": [1]}], "n_predict": 64}
    body |= {"response_fields": ["content", "timings/prompt_n"], "samplers": ["top_k", "infill"]}
    with serving(actor, tokenizer) as client:
        reply = post(client, "/infill", json=body).json()
        assert reply["content"] == "1\n    y = 2\n" and set(reply) == {*body["response_fields"]}
        middle = "<|fim_prefix|>if a:\n    x = <|fim_suffix|>\nend<|fim_middle|>"
        assert actor.prompt == f"<|file_sep|>b.py\nEXTRA\n<|file_sep|>\n{middle}"
        assert post(client, "/infill", json=body | {"n_predict": 0}).json()["content"] == ""
        asked = {"prompt": "x = ", "suffix": "", "stream": True}
        lines = post(client, "fim/completions", json=asked).text.split("data: ")[1:-1]
        deltas = [json.loads(line)["choices"][0]["delta"]["content"] for line in lines]
        assert "".join(deltas) == actor.line and actor.prompt.endswith("<|fim_middle|>")


def test_a_keystroke_takes_over_the_last_one_s_cache_and_index(tmp_path, monkeypatch):
    tokenizer, made = tokenizer_for(CODER, tmp_path), []
    monkeypatch.setattr("prompt_lookup.engine.prefix_cache.copy_of_prefix", None)
    monkeypatch.setattr("servers.AutoDrafter", lambda n: made.append(n) or pl.AutoDrafter(n))
    with serving(Actor(tokenizer, "1"), tokenizer) as client:
        for typed in ("x", "x ", "x =", "x "):
            body = {"input_prefix": "a = 1\n" * 99, "prompt": typed, "input_suffix": "\nb = 2" * 99}
            reused = post(client, "/infill", json=body).json()["timings"]["cache_n"]
            assert (reused >= 576) == (typed != "x")
    assert len(made) == 1


@pytest.mark.parametrize("allowed", [False, True])
def test_control_tokens_need_their_flag_and_the_log_has_no_text(allowed, tmp_path, caplog):
    caplog.set_level(logging.INFO, "prompt_lookup")
    tokenizer = tokenizer_for(CODER, tmp_path)
    with serving(Actor(tokenizer, "REPLY"), tokenizer, control_tokens=allowed) as client:
        reply = client.completions.create(model="any", prompt="<|fim_prefix|>SECRET<|fim_middle|>")
        assert post(client, "chat/completions", json={"messages": HELLO, "n": 99}).is_error
        while "tokens per pass" not in caplog.text:
            time.sleep(0.01)
    assert (reply.usage.prompt_tokens == 8) == allowed != ("--control-tokens" in caplog.text)
    assert "POST /v1/completions 200: 0 tokens reused" in caplog.text
    assert "POST /v1/chat/completions 400: n:" in caplog.text
    assert "SECRET" not in caplog.text and "REPLY" not in caplog.text


@pytest.mark.parametrize("is_open", [False, True])
def test_only_named_pages_and_containers_with_the_key_get_in(is_open, tmp_path):
    tokenizer, page = tokenizer_for(CODER, tmp_path), "http://localhost:3000"
    options = {"origins": [page], "api_key": "key"} if is_open else {}
    with serving(Actor(tokenizer), tokenizer, **options) as client:

        def ask(method, **headers):
            url = str(client.base_url.join("models"))
            return httpx.request(method, url, headers=headers, trust_env=False, verify=False)

        for origin in (page, "http://localhost:3001"):
            reply = ask("OPTIONS", **{"Origin": origin, "Access-Control-Request-Method": "POST"})
            let_in = reply.headers.get("access-control-allow-origin")
            assert let_in == (page if is_open and origin == page else None)
        key = {"Authorization": "Bearer key"}
        assert ask("GET", Host="host.docker.internal:8080", **key).is_success == is_open
        assert "--api-key" in ask("GET", Host="host.docker.internal").text
        assert ask("GET", Host="other.test", **key).status_code == 403
