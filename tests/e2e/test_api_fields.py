"""The fields that vLLM, SGLang and llama.cpp add to OpenAI's chats and completions."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.fixtures import vocabularies
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import TINY, make_config, write_checkpoint
from tests.fixtures.schemas import of, strict
from tests.support.daemon import Daemon, Json
from tests.support.oracle import FLOAT32_WORST_ERROR, Oracle
from tests.support.schemas import check
from tests.support.templates import real_template
from tests.support.tools import calls_of, tool

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = TINY["max_position_embeddings"]
HELLO = [{"role": "user", "content": "Hello world"}]
EXACT = {"seed": 1, "return_token_ids": True}
STOP = vocabularies.TURN_END_ID
POINT = strict(x=of("integer", minimum=0, maximum=99), on=of("boolean"))


@pytest.fixture(scope="module")
def tokenizer() -> Tokenizer:
    return Tokenizer.from_str(vocabularies.byte_level())


@pytest.fixture(scope="module")
def thinker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """Its prompts open a <think>. It has an adapter, and SentencePiece's two tokens for each letter."""
    folder = tmp_path_factory.mktemp("thinker")
    template = real_template("qwen3_thinking_2507")
    overrides = {"max_position_embeddings": 2048}
    write_checkpoint(
        folder / "model", "llama", overrides, tokenizer=vocabularies.sentencepiece(), chat_template=template
    )
    with Daemon(folder / "model", {"adapter.tuned.path": write_adapter(folder / "tuned", make_config())}) as daemon:
        yield daemon


def first(daemon: Daemon, prompt: object = "Hello", **fields: object) -> Json:
    return daemon.complete(prompt, **EXACT | fields)["choices"][0]


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_prompt_logprobs_match_transformers(daemon: Daemon, tiny_model: Path, tokenizer: Tokenizer) -> None:
    import torch

    greedy = first(daemon, "日本語の🙂", temperature=0, max_tokens=3, ignore_eos=True)
    prompt = greedy["prompt_token_ids"] + greedy["token_ids"]
    with torch.no_grad():
        truth = Oracle(tiny_model).float32(torch.tensor([prompt])).logits[0].log_softmax(-1)
    for count in (0, 4):
        choice = first(daemon, prompt, prompt_logprobs=count, max_tokens=2)
        assert choice["logprobs"] is None and len(choice["token_ids"]) == 2 and choice["prompt_logprobs"][0] is None
        for token, row, entries in zip(prompt[1:], truth[:-1], choice["prompt_logprobs"][1:], strict=True):
            order = row.argsort(descending=True).tolist()
            assert list(map(int, entries)) == list(dict.fromkeys([token, *order[:count]]))
            for key, entry in entries.items():
                rank = order.index(int(key)) + 1
                assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=FLOAT32_WORST_ERROR)
                assert entry["rank"] == (rank if rank <= max(count, 1) else None)
                assert entry["decoded_token"] == tokenizer.decode([int(key)], skip_special_tokens=False)
        assert choice["prompt_logprobs"][-1][str(prompt[-1])]["rank"] == 1


@pytest.mark.parametrize(("listed", "of_prompt"), [(0, 20), (5, 2)])
def test_prompt_logprobs_change_nothing_else(daemon: Daemon, listed: int, of_prompt: int) -> None:
    for echo in (False, True):
        fields = {"prompt": ["Hello world", [5]], "n": 2, "logprobs": listed, "echo": echo, **EXACT}
        choices = daemon.complete(**fields, prompt_logprobs=of_prompt)["choices"]
        assert [len(choice.pop("prompt_logprobs")) for choice in choices] == [
            len(c["prompt_token_ids"]) for c in choices
        ]
        assert choices == daemon.complete(**fields)["choices"]
    # Its reply is too long to be written in one piece.
    messages = [{"role": "user", "content": "Hello world " * 60}]
    fields = {"n": 2, "max_tokens": 4, "logprobs": True, "top_logprobs": listed, **EXACT}
    chat = daemon.chat(messages, **fields, prompt_logprobs=of_prompt)
    assert chat["choices"] == daemon.chat(messages, **fields)["choices"]
    assert chat["choices"][0]["logprobs"]["refusal"] is None
    scored = first(daemon, chat["prompt_token_ids"], max_tokens=0, prompt_logprobs=of_prompt, logprobs=listed)
    assert chat["prompt_logprobs"] == scored["prompt_logprobs"]


def test_no_token_loses_its_score_to_one_that_prints_alike(daemon: Daemon, thinker: Daemon) -> None:
    text = "日本語の🙂"
    fields = {"max_tokens": 0, "echo": True, "logprobs": 20}
    for served, prompt in ((daemon, text), (thinker, list(range(5, 500)))):
        choice = first(served, prompt, **fields)
        named, by_id = choice["logprobs"], first(served, prompt, **fields, return_tokens_as_token_ids=True)["logprobs"]
        assert by_id["tokens"] == [f"token_id:{token}" for token in choice["prompt_token_ids"]]
        for logprobs in (named, by_id):
            for token, value, top in list(
                zip(*map(logprobs.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True)
            )[1:]:
                assert top[token] == value and len(top) in (20, 21)
        for top, top_by_id in zip(named["top_logprobs"][1:], by_id["top_logprobs"][1:], strict=True):
            assert list(top.values()) == list(top_by_id.values())
    assert any(key.startswith("token_id:") for top in named["top_logprobs"][1:] for key in top)

    def bytes_of(name: str) -> bytes:
        spelt = name.removeprefix("bytes:").encode()
        return spelt.decode("unicode_escape").encode("latin-1") if name.startswith("bytes:") else spelt

    assert b"".join(map(bytes_of, first(daemon, text, **fields)["logprobs"]["tokens"][1:])) == text.encode()
    (chat,) = daemon.chat(HELLO, max_tokens=3, logprobs=True, return_tokens_as_token_ids=True, **EXACT)["choices"]
    assert [item["token"] for item in chat["logprobs"]["content"]] == [f"token_id:{i}" for i in chat["token_ids"]]


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_truncation_is_that_of_tokenizers(daemon: Daemon, side: str | None) -> None:
    reference = Tokenizer.from_str(vocabularies.byte_level())
    text = " ".join(vocabularies.CORPUS) * 16
    ids = reference.encode(text).ids
    assert len(ids) > 2 * CONTEXT
    for wanted, kept in ((1, 1), (7, 7), (-1, CONTEXT - 3)):
        fields = {"truncate_prompt_tokens": wanted, "truncation_side": side, "max_tokens": 3}
        reference.enable_truncation(kept, direction=side or "left")
        cut = first(daemon, text, **fields, echo=True)
        assert cut["prompt_token_ids"] == reference.encode(text).ids
        assert cut["text"] == first(daemon, cut["prompt_token_ids"], max_tokens=3, echo=True)["text"]
        assert first(daemon, ids, **fields)["prompt_token_ids"] == (ids[:kept] if side == "right" else ids[-kept:])
    whole = daemon.chat(HELLO, max_tokens=1, truncate_prompt_tokens=-1, **EXACT)["prompt_token_ids"]
    assert whole == daemon.post("/tokenize", {"messages": HELLO}).ok()["tokens"]
    chat = daemon.chat(HELLO, max_tokens=1, truncate_prompt_tokens=5, truncation_side=side, **EXACT)
    assert (chat["prompt_token_ids"], chat["usage"]["prompt_tokens"]) == (
        whole[:5] if side == "right" else whole[-5:],
        5,
    )


def test_allowed_tokens_and_bad_words_match_transformers(
    daemon: Daemon, tiny_model: Path, tokenizer: Tokenizer
) -> None:
    import torch

    prompt = [9, 8, 7]
    allowed = sorted({token for word in ("q", "z", "x", " the", "the") for token in encode(tokenizer, word)})
    words = ["qq", "zz", "xx", "qzq", "zxz", "xq", "  the"]
    runs = [encode(tokenizer, space + word.lstrip()) for word in words for space in ("", " ")]
    model = Oracle(tiny_model).float32
    replies = []
    for fields, options in (
        ({"allowed_token_ids": allowed * 2}, {}),
        ({"allowed_token_ids": allowed, "bad_words": words}, {"bad_words_ids": runs}),
    ):
        options |= {"prefix_allowed_tokens_fn": lambda *_: allowed, "do_sample": False, "max_new_tokens": 24}
        expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        replies.append(first(daemon, prompt, temperature=0, max_tokens=24, **fields)["token_ids"])
        assert replies[-1] == expected
    assert replies[0] != replies[1]


def test_a_bad_word_counts_only_in_the_reply(daemon: Daemon, tokenizer: Tokenizer) -> None:
    q, z, line = encode(tokenizer, "qz\n")
    fields = {"max_tokens": 1, "logit_bias": {str(z): 100, str(line): 50}}
    assert first(daemon, [q], bad_words=["qz"], **fields)["token_ids"] == [z]
    assert first(daemon, [q], bad_words=["z"], **fields)["token_ids"] == [line]
    assert first(daemon, [q], bad_words=["z", "\n"], **fields)["token_ids"] not in ([z], [line])


def test_a_filter_with_stop_tokens_and_grammars(daemon: Daemon, tokenizer: Tokenizer) -> None:
    q, z, one, two = encode(tokenizer, "qz") + encode(tokenizer, "1") + encode(tokenizer, "2")
    eager = {"logit_bias": {str(STOP): 100}}
    assert first(daemon, allowed_token_ids=[q], max_tokens=3, **eager)["token_ids"] == [q] * 3
    assert first(daemon, allowed_token_ids=[q, STOP], min_tokens=2, **eager)["token_ids"] == [q, q, STOP]
    assert first(daemon, allowed_token_ids=[q, STOP], bad_words=["qq"], min_tokens=1)["token_ids"] == [q, STOP]
    for choice in daemon.complete("a", n=8, guided_regex="[0-9]{6}", allowed_token_ids=[q, one, two], bad_words=["11"])[
        "choices"
    ]:
        assert (
            re.fullmatch("[12]{6}", choice["text"]) and "11" not in choice["text"] and choice["finish_reason"] == "stop"
        )
    for fields in (
        {"allowed_token_ids": [q], "bad_words": ["qqq"]},
        {"allowed_token_ids": [q, STOP], "bad_words": ["qq"], "min_tokens": 2},
        {"allowed_token_ids": [q, z, STOP], "guided_choice": ["qz1"]},
        {"allowed_token_ids": [q], "guided_json": POINT, "n": 3},
    ):
        assert daemon.post(COMPLETIONS, {"prompt": "a", **fields}).error(400)["code"] == "no_token_allowed"
        stream = daemon.stream(COMPLETIONS, prompt="a", **fields)
        assert list(stream)[-1]["error"]["code"] == "no_token_allowed" and not stream.done


def test_each_spelling_of_a_constraint_holds(daemon: Daemon) -> None:
    def texts(spellings: list[Json]) -> list[str]:
        replies = [daemon.chat(HELLO, n=6, seed=1, max_tokens=200, **fields)["choices"] for fields in spellings]
        assert all(choices == replies[0] for choices in replies)
        assert {choice["finish_reason"] for choice in replies[0]} == {"stop"}
        return [choice["message"]["content"] for choice in replies[0]]

    schemas = [{name: form} for name in ("guided_json", "json_schema") for form in (POINT, json.dumps(POINT))]
    schemas += [{"structured_outputs": {"json": POINT, "regex": None, "disable_any_whitespace": False}}]
    schemas += [{"response_format": {"type": kind, "schema": POINT}} for kind in ("json_object", "json_schema")]
    for text in texts([*schemas, {"response_format": {"type": "json_object"}, "guided_json": POINT}]):
        check(POINT, text)
    pattern = r'(\d{3}|é")-[a-c]{2,4}\n'
    for text in texts([{"guided_regex": pattern}, {"regex": pattern}, {"structured_outputs": {"regex": pattern}}]):
        assert re.fullmatch(pattern, text, re.ASCII)
    labels = ["yes", "yes, (a|b)*", "日本", "<|im_end|>"]
    chosen = set(texts([{"guided_choice": labels}, {"structured_outputs": {"choice": labels}}]))
    assert len(chosen) > 1 and chosen <= set(labels)
    assert first(daemon, guided_choice=[""])["text"] == ""
    as_object = first(daemon, response_format={"type": "json_object"})
    assert first(daemon, structured_outputs={"json_object": True}) == as_object != first(daemon)


def test_other_servers_names_mean_the_same(thinker: Daemon) -> None:
    eager = {"logit_bias": {str(STOP): 100}}
    repeating = {"logit_bias": {"300": 12}, "temperature": 0}
    for alias, name, value, others in (
        ("n_predict", "max_tokens", 3, {}),
        ("max_new_tokens", "max_tokens", 3, {}),
        ("min_new_tokens", "min_tokens", 3, eager),
        ("n_cmpl", "n", 2, {}),
        ("repeat_penalty", "repetition_penalty", 50, repeating),
        ("no_stop_trim", "include_stop_str_in_output", True, {"stop": "b", "guided_choice": ["abc"]}),
        ("lora_path", "model", "tuned", {}),
    ):
        by_alias, by_name, without = (
            thinker.complete("Hello", **EXACT | others | field) for field in ({alias: value}, {name: value}, {})
        )
        assert by_alias["choices"] == by_name["choices"] != without["choices"], alias
        assert by_alias["model"] == by_name["model"]
    assert len(first(thinker, [5] * 2000, n_predict=-1, ignore_eos=True)["token_ids"]) == 48
    thinker.post(COMPLETIONS, {"prompt": "a", "lora_path": "absent"}).error(404)
    assert (
        thinker.post(COMPLETIONS, {"prompt": "a", "model": "tuned", "lora_path": "b"}).error(400)["param"]
        == "lora_path"
    )


def test_reasoning_has_both_names_and_is_counted(thinker: Daemon) -> None:
    fields = {"messages": HELLO, "max_tokens": 6, "n": 2, "allowed_token_ids": list(range(300, 400)), **EXACT}
    reply = thinker.chat(**fields)
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] != "" == message["content"]
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 12}
    *chunks, last = thinker.stream(CHAT, **fields, stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"][0]["index"] == 0]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == message["reasoning"]
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 12}
    for hiding in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        hidden = thinker.chat(**fields, **hiding)
        assert hidden["choices"][0]["token_ids"] == reply["choices"][0]["token_ids"]
        assert hidden["usage"]["completion_tokens_details"] == {"reasoning_tokens": 12}
        assert "reasoning" not in json.dumps([hidden["choices"], *thinker.stream(CHAT, **fields, **hiding)])


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(thinker: Daemon) -> None:
    tools = [tool(name, POINT) for name in ("q", "x", "z")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("x"), tool("z")]}}
    messages = [*HELLO, {"role": "assistant", "content": "Done."}]  # so that no <think> is open
    fields = {"tools": tools, "n": 8, "max_tokens": 200, "parallel_tool_calls": False, "add_generation_prompt": False}
    # And none can begin.
    vocabulary = Tokenizer.from_str(vocabularies.sentencepiece()).get_vocab()
    fields["allowed_token_ids"] = [token for name, token in vocabulary.items() if "h" not in name and name != "<0x68>"]
    reply = thinker.chat(messages, tool_choice=allowed, temperature=100, **fields, **EXACT)
    assert {name for choice in reply["choices"] for name, _ in calls_of(choice)} == {"x", "z"}
    assert reply["prompt_token_ids"] == thinker.chat(messages, **fields | EXACT | {"max_tokens": 1})["prompt_token_ids"]


def test_a_tool_that_is_not_strict_never_fails_over_its_schema(thinker: Daemon) -> None:
    for schema in (strict(a={"unevaluatedItems": False}), strict(a={"$ref": "#/absent"}), strict(a={"type": 7})):
        lax = tool("f", schema)
        for choice in ("auto", "required", tool("f")):
            thinker.chat(HELLO, tools=[lax], tool_choice=choice, max_tokens=1)
            held = lax | {"function": lax["function"] | {"strict": True}}
            body = {"messages": HELLO, "tools": [held], "tool_choice": choice, "max_tokens": 1}
            assert thinker.post(CHAT, body).error(400)["param"] == "tools"
            assert thinker.post(CHAT, body | {"guided_json": POINT}).error(400)["param"] == "tools"


def test_a_pattern_is_all_of_the_content(thinker: Daemon) -> None:
    """Neither SentencePiece's decoder nor the reader of turns may drop its white space."""
    continued = {"messages": [*HELLO, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    closed = continued | {"continue_final_message": False, "add_generation_prompt": False}
    for fields in (continued, closed):
        choices = thinker.chat(**fields, regex=" [a-z]{4}\n", n=8, seed=1, max_tokens=8)["choices"]
        answers = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
        assert answers and all(re.fullmatch(" [a-z]{4}\n", answer) for answer in answers)


def test_a_pattern_keeps_its_space_after_a_prompt_without_text(thinker: Daemon) -> None:
    for fields in ({"regex": " ab"}, {"guided_choice": [" ab"]}):
        assert first(thinker, [vocabularies.BOS_ID], **fields)["text"] == " ab"


def test_wishes_about_reasoning_reach_the_template(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    template = "{{ reasoning_effort }};{{ enable_thinking }};" + vocabularies.CHAT_TEMPLATE
    daemon = serve(write_checkpoint(tmp_path, chat_template=template))

    def prompt(**fields: object) -> str:
        tokens = daemon.chat(**{"messages": HELLO, "max_tokens": 1} | EXACT | fields)["prompt_token_ids"]
        assert daemon.post("/tokenize", {"messages": HELLO} | fields).ok()["tokens"] == tokens
        return daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]

    for fields, start in (
        ({}, ";;"),
        ({"reasoning_effort": "low"}, "low;True;"),
        ({"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "high;True;"),
        ({"reasoning": {"enabled": False}}, ";False;"),
        ({"reasoning": {"max_tokens": 2000}}, ";True;"),
        ({"thinking": {"type": "disabled"}}, ";False;"),
    ):
        assert prompt(**fields).startswith(start), fields
    assert ";False;" in prompt(reasoning_effort="none")
    assert ";True;" in prompt(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert prompt(messages=begun, continue_final_message=True) == prompt() + "It is"


def test_the_agents_routes_share_the_fields(daemon: Daemon, tokenizer: Tokenizer) -> None:
    for path, body, text_of in (
        (
            "/v1/responses",
            {"input": "Hi", "max_output_tokens": 16},
            lambda reply: reply["output"][0]["content"][0]["text"],
        ),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 16}, lambda reply: reply["content"][0]["text"]),
    ):
        body |= {"model": daemon.model_name}
        assert text_of(daemon.post(path, body | {"structured_outputs": {"choice": ["yes"]}}).ok()) == "yes"
        narrow = {"allowed_token_ids": encode(tokenizer, "qz"), "bad_words": ["z"]}
        assert text_of(daemon.post(path, body | narrow).ok()) == "q" * 16
        assert "'mirostat'" in daemon.post(path, body | {"mirostat": 2}).error(400)["message"]


REFUSALS = [
    ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    ({"truncation_side": "middle"}, "truncation_side", '"left"'),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message", "both"),
    ({"allowed_token_ids": [10**6]}, "allowed_token_ids", "1000000"),
    ({"allowed_token_ids": [STOP], "min_tokens": 1}, "allowed_token_ids", "only stop tokens"),
    ({"allowed_token_ids": [STOP], "bad_words": ["<|im_end|>"]}, "bad_words", "every token"),
    ({"bad_words": [""]}, "bad_words", "1 to 1024 bytes"),
    ({"bad_words": ["a"] * 2049}, "bad_words", "at most 2048"),
    ({"bad_words": ["qz" * 500] * 17}, "bad_words", "32768 tokens"),
    ({"guided_json": "{"}, "guided_json", "The text of 'guided_json'"),
    ({"guided_regex": "(a"}, "guided_regex", "'guided_regex'"),
    ({"guided_choice": ["a", 1]}, "guided_choice", "string"),
    ({"regex": "a", "response_format": {"type": "json_object"}}, "regex", "'response_format' and 'regex'"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least one"),
    ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "structured_outputs", "'grammar'"),
    ({"structured_outputs": {"json_schema": POINT}}, "structured_outputs", "'json_schema'"),
    ({"response_format": {"type": "structural_tag"}}, "response_format", "'structural_tag'"),
    ({"reasoning_effort": "<|im_end|>"}, "reasoning_effort", "minimal"),
    ({"reasoning": {"effort": 3}}, "reasoning", "minimal"),
    ({"thinking": {"type": "on"}}, "thinking", "adaptive"),
    ({"n_predict": 0}, "n_predict", "at least 1"),
    ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "not supported"),
    (
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("f")]}}},
        "tool_choice",
        "'f'",
    ),
]


def test_mistakes_are_named(daemon: Daemon) -> None:
    for fields, param, cause in REFUSALS:
        error = daemon.post(CHAT, {"messages": HELLO, **fields}).error(400)
        assert error["param"] == param and cause in error["message"], error
