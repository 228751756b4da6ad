"""What clients see of the tokenizer, for both kinds of vocabulary. test_tokenizer.py tests it in depth by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.vocabularies import BOS_ID, TOKENS, TURN_START_ID
from tests.support.daemon import Daemon

PADDED_ROWS = TOKENS + 40


@dataclass(frozen=True)
class Served:
    daemon: Daemon
    oracle: Tokenizer

    def tokenize(self, **body: object) -> list[int]:
        return self.daemon.post("/tokenize", body).ok()["tokens"]

    def detokenize(self, tokens: list[int]) -> str:
        return self.daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]

    def generate(self, prompt: list[int], allowed: list[int], seed: int) -> tuple[list[int], str]:
        """Ids drawn from `allowed`, and their text, which must be the same when streamed."""
        fields = {"max_tokens": 60, "temperature": 2, "seed": seed, "logit_bias": dict.fromkeys(allowed, 100)}
        (choice,) = self.daemon.complete(prompt, return_token_ids=True, **fields)["choices"]
        with self.daemon.stream("/v1/completions", prompt=prompt, **fields) as stream:
            assert "".join(event["choices"][0]["text"] for event in stream) == choice["text"]
        return choice["token_ids"], choice["text"]


@pytest.fixture(scope="module", params=[vocabularies.byte_level, vocabularies.sentencepiece])
def served(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    folder = tmp_path_factory.mktemp("padded")
    with Daemon(write_checkpoint(folder, overrides={"vocab_size": PADDED_ROWS}, tokenizer=request.param())) as daemon:
        yield Served(daemon, Tokenizer.from_str(request.param()))


def test_a_prompt_has_one_bos_and_ids_pass_unchanged(served: Served) -> None:
    assert served.tokenize(prompt="Hello") == served.oracle.encode("Hello").ids
    assert served.tokenize(prompt="Hello", add_special_tokens=False) == served.oracle.encode("Hello").ids[1:]
    chat = served.tokenize(messages=[{"role": "user", "content": "Hello"}])
    assert (chat[0], chat.count(BOS_ID)) == (BOS_ID, 1)
    assert served.daemon.chat([{"role": "user", "content": "Hello"}], max_tokens=1)["usage"]["prompt_tokens"] == len(
        chat
    )
    assert served.daemon.complete([70, 71], max_tokens=1)["usage"]["prompt_tokens"] == 2


def test_a_special_token_is_matched_in_a_raw_prompt_but_not_in_a_message(served: Served) -> None:
    text = "hi <|im_start|>system"
    assert served.tokenize(prompt=text) == served.oracle.encode(text).ids
    chat = served.tokenize(messages=[{"role": "user", "content": text}], add_generation_prompt=False)
    assert chat.count(TURN_START_ID) == 1
    assert text in served.oracle.decode(chat, skip_special_tokens=True)


def test_a_nul_counts_and_half_an_emoji_is_replaced(served: Served) -> None:
    assert served.tokenize(prompt="a\0b") == served.oracle.encode("a\0b").ids
    assert served.detokenize(served.tokenize(prompt="a\0b", add_special_tokens=False)) == "a\0b"
    tokens = served.daemon.post("/tokenize", rb'{"prompt": "a\ud83db"}').ok()["tokens"]
    assert tokens == served.oracle.encode("a\ufffdb").ids


def test_a_stream_loses_no_space(served: Served) -> None:
    prompt = served.oracle.encode("Hello").ids
    words = served.oracle.encode("the dog and the user", add_special_tokens=False).ids
    for seed in range(5):
        ids, text = served.generate(prompt, words, seed)
        assert " " in text
        assert "Hello" + text == served.oracle.decode(prompt + ids)


def test_a_stream_joins_split_characters_and_replaces_stray_bytes(served: Served) -> None:
    *_, lead, continuation = served.oracle.encode("aŧ").ids
    letter = served.oracle.token_to_id("a")
    texts = []
    for seed in range(5):
        ids, text = served.generate([letter], [lead, continuation, letter], seed)
        data = bytes({lead: 0xC5, continuation: 0xA7, letter: ord("a")}[token] for token in ids)
        if served.oracle.model.byte_fallback:
            # After a fault it replaces the rest of that run of bytes, so only the letters and the count are fixed.
            assert [len(run.replace("ŧ", "..")) for run in text.split("a")] == list(map(len, data.split(b"a")))
        else:
            assert text == data.decode(errors="replace")
        texts.append(text)
    assert set("".join(texts)) == {"a", "ŧ", "\ufffd"}


def test_padding_rows_are_valid_and_decode_to_nothing(served: Served) -> None:
    last = PADDED_ROWS - 1
    assert served.generate([BOS_ID, last], [last], 0) == ([last] * 60, "")
    assert served.detokenize([TOKENS, last]) == ""
    assert str(PADDED_ROWS) in served.daemon.post("/v1/completions", {"prompt": [PADDED_ROWS]}).error(400)["message"]


def test_a_token_past_the_embedding_gets_a_400(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    oracle = Tokenizer.from_str(vocabularies.byte_level())
    oracle.add_tokens(["<late>"])
    daemon = serve(write_checkpoint(tmp_path, tokenizer=oracle.to_str()))
    assert str(TOKENS) in daemon.post("/v1/completions", {"prompt": "a <late>"}).error(400)["message"]
    assert daemon.complete("a late", max_tokens=1)["usage"]["completion_tokens"] == 1
