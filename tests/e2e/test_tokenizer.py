"""The tokenizer and detokenizer against the `tokenizers` library, through tests/tools/text/tokenize.c."""

from __future__ import annotations

import codecs
import json
import random
import subprocess
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.daemon import BUILD, LONG
from tests.support.vocabularies import NAMES, real_vocabulary

Json = dict[str, Any]

DRIVER = BUILD / "tests/tools/text/tokenize"
SCALE = 20 if LONG else 1
PROSE = (
    "The quick brown fox doesn't jump; we'll see, they've said I'M HERE and it'S camelCaseWord's turn. "
    "def main(argv):\n\treturn {'x': [1, 2.50, 0x1F]}  # https://example.com/a/b?q=1234567\r\n"
    "Größe naïve façade İstanbul ǅ ſ K Å Привет, мир! Γειά σου مرحبا بالعالم ١٢٣ שָׁלוֹם नमस्ते दुनिया क़ สวัสดีครับ "
    "你好，世界。 こんにちは がぎ か\u3099 안녕하세요 \u1112\u1161\u11ab 가\u11a7 Tiếng Việt e\u0323\u0302 "
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ ½ Ⅷ ² ∑ € \ufffd \ufeff ▁ ▁▁x Ġ <0x41> "
)
SPACES = [" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", *"\0\v\f\x1c\x85\xa0\u180e\u200b\u2028\u3000"]
BLOCKS = [(0, 0x7F), (0x80, 0x36F), (0x300, 0x36F), (0x370, 0x2FFF), (0x3000, 0xD7FF), (0xE000, 0x1FFFF)]


def mixed_strings(count: int, extras: Iterable[str] = (), seed: int = 1) -> list[str]:
    """Slices of prose, white space, random characters, repeats and `extras`, whole or cut, in any order."""
    rng = random.Random(seed)
    extras = [*extras, "'s"]

    def fragment() -> str:
        start = rng.randrange(len(PROSE))
        match rng.randrange(8):
            case 0 | 1 | 2:
                return PROSE[start : start + rng.randrange(1, 30)]
            case 3:
                return rng.choice(SPACES)
            case 4:
                block = rng.choice(BLOCKS)
                return "".join(chr(rng.randint(*block)) for _ in range(rng.randrange(1, 6)))
            case 5:
                return PROSE[start : start + rng.randrange(1, 3)] * rng.randrange(2, 40)
            case _:
                return rng.choice(["", " "]) + rng.choice(extras)[: rng.choice([None, None, None, -1])]

    return ["", " ", *("".join(fragment() for _ in range(rng.randrange(1, 9))) for _ in range(count))]


def drive(folder: Path, requests: list[Json]) -> tuple[Json, list[Json]]:
    """What loading reported, and the answer to each request."""
    lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
    done = subprocess.run([DRIVER, folder], input=lines.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    loaded, *answers = map(json.loads, done.stdout.splitlines())
    assert len(answers) == len(requests)
    return loaded, answers


def saved(tokenizer: Tokenizer, folder: Path) -> Path:
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reference(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def added_names(oracle: Tokenizer) -> list[str]:
    return [token.content for token in oracle.get_added_tokens_decoder().values()][:24]


def assert_same_ids(folder: Path, oracle: Tokenizer, texts: list[str]) -> None:
    _, answers = drive(folder, [{"text": text} for text in texts])
    for text, answer in zip(texts, answers, strict=True):
        assert answer["ids"] == oracle.encode(text, add_special_tokens=False).ids, ascii(text[:300])


def reference_text(oracle: Tokenizer, ids: list[int], skipped: set[int]) -> str:
    """Skips by id. `tokenizers` skips by spelling, and so leaks a special token that its normalizer respells."""
    return oracle.decode([token for token in ids if token not in skipped], skip_special_tokens=False)


def assert_matches_tokenizers(folder: Path, count: int) -> None:
    """Encodes mixed strings; decodes their ids and random ones, whole, streamed, and streamed after a prompt."""
    oracle, rng = reference(folder), random.Random(2)
    size = oracle.get_vocab_size()
    special_ids = {token for token, added in oracle.get_added_tokens_decoder().items() if added.special}
    requests: list[Json] = []
    expected: list[Any] = []
    for text in mixed_strings(count, added_names(oracle)):
        special, skip = rng.random() < 0.5, rng.random() < 0.5
        ids = oracle.encode(text, add_special_tokens=special).ids
        # The low ids are single bytes, and the high ones added tokens and padding.
        noise = [rng.randrange(*rng.choice([(300,), (size,), (size - 8, size + 3)])) for _ in range(rng.randrange(9))]
        requests.append({"text": text, "add_special_tokens": special, "max_tokens": len(ids)})
        requests.append({"ids": ids, "skip_special_tokens": skip})
        requests.append({"ids": ids, "skip_special_tokens": skip, "prompt_count": rng.randint(0, len(ids))})
        requests.append({"ids": noise, "skip_special_tokens": skip})
        skipped = special_ids if skip else set()
        expected.append((ids, reference_text(oracle, ids, skipped), reference_text(oracle, noise, skipped)))
    loaded, answers = drive(folder, requests)
    assert loaded["vocab_size"] == size
    for index, (ids, text, noise_text) in enumerate(expected):
        encoded, streamed, continued, noisy = answers[4 * index : 4 * index + 4]
        asked = ascii(requests[4 * index : 4 * index + 4])
        assert encoded.get("ids") == ids, asked
        assert streamed["text"] == "".join(streamed["deltas"]) == text, asked
        assert continued["deltas"] == streamed["deltas"][requests[4 * index + 2]["prompt_count"] :], asked
        assert noisy["text"] == noise_text, asked
        if not (oracle.model.byte_fallback and "\ufffd" in noise_text):
            assert "".join(noisy["deltas"]) == noise_text, asked


@pytest.mark.parametrize("name", NAMES)
def test_real_vocabulary(name: str) -> None:
    assert_matches_tokenizers(real_vocabulary(name), 1500 * SCALE)


@cache
def trained_json(byte_level: bool) -> str:
    """A small model, trained without splitting so that its merges cross words and a wrong split shows."""
    tokenizer = Tokenizer(models.BPE(unk_token=None if byte_level else "<unk>"))
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        tokenizer.decoder = decoders.Metaspace()
        # Some bytes have no token, so that fallback bytes and unknown tokens meet.
        options = {"limit_alphabet": 150, "special_tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(0xE8))]}
    trainer = trainers.BpeTrainer(vocab_size=1500, max_token_length=8, show_progress=False, **options)
    tokenizer.train_from_iterator(mixed_strings(600, seed=3), trainer)
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = []
    return json.dumps(description)


def trained(byte_level: bool, model: Json | None = None, **parts: Any) -> Tokenizer:
    description = json.loads(trained_json(byte_level))
    description["model"].update(model or {})
    tokenizer = Tokenizer.from_str(json.dumps(description))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<n>", special=True, normalized=True)])
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("word", single_word=True, normalized=False),
            AddedToken("<s>>", normalized=False),
            AddedToken("\n\n", normalized=False),
            AddedToken("cafe\u0301 中", normalized=True),
        ]
    )
    return tokenizer


def then_bytes(*steps: pre_tokenizers.PreTokenizer, prefix: bool = False) -> Json:
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)
    return {"byte_level": True, "pre_tokenizer": pre_tokenizers.Sequence([*steps, last])}


def fallback_decoder(strip: int) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", strip, 0)]
    return decoders.Sequence(steps)


LEGACY_NORMALIZER = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
LAYOUTS: dict[str, Json] = {
    **{
        f"metaspace-{scheme}-split-{split}": {
            "byte_level": False,
            "model": {"fuse_unk": split},
            "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split),
            "decoder": decoders.Metaspace(prepend_scheme=scheme),
        }
        for scheme in ("first", "always", "never")
        for split in (False, True)
    },
    **{
        f"split-{behavior}-invert-{invert}": then_bytes(pre_tokenizers.Split(Regex(r"\s|\p{Ll}+"), behavior, invert))
        for behavior in ("isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous")
        for invert in (False, True)
    },
    "llama2": {
        "byte_level": False,
        "model": {"byte_fallback": True, "fuse_unk": True},
        "normalizer": LEGACY_NORMALIZER,
        "pre_tokenizer": None,
        "decoder": fallback_decoder(1),
    },
    "mistral-v3": {
        "byte_level": False,
        "model": {"byte_fallback": True, "ignore_merges": True},
        "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "decoder": fallback_decoder(1),
    },
    "gemma": {
        "byte_level": False,
        "model": {"byte_fallback": True},
        "normalizer": normalizers.Replace(" ", "▁"),
        "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
        "decoder": fallback_decoder(0),
    },
    "no-unknown-token": {"byte_level": False, "model": {"unk_token": None}},
    "granite": {
        "byte_level": True,
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        ),
    },
    "two-tokens-first": then_bytes()
    | {
        "post_processor": processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing(single="</s> <s> $A", special_tokens=[("<s>", 1500), ("</s>", 1501)]),
            ]
        )
    },
    "digit-runs": then_bytes(pre_tokenizers.Digits(individual_digits=False), prefix=True),
    "prefix-space": {"byte_level": True, "normalizer": normalizers.NFC(), "pre_tokenizer": pre_tokenizers.ByteLevel()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trained_vocabulary(layout: str, tmp_path: Path) -> None:
    assert_matches_tokenizers(saved(trained(**LAYOUTS[layout]), tmp_path), 200 * SCALE)


@cache
def every_character() -> list[str]:
    """Planes 4 to 13 are empty, and 15 and 16 private; they and the large uniform blocks are sampled."""
    uniform = {"Cn": 0x20000, "Co": 0, "Lo": 0x20000}
    return [
        chr(code)
        for code in range(0x110000)
        if (category := unicodedata.category(chr(code))) != "Cs"
        and (LONG or code < uniform.get(category, 0x110000) or code % 61 == 0)
    ]


KIMI_PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    "pattern",
    [
        KIMI_PATTERN,
        r"[a-z&&[^aeiou]]+",
        r"[^\p{L}&&[^a-m]]+",
        r"[[a-f][^\p{L}]x]+|[\p{L}&&\p{^Latin}&&[^а-я]]",
        r"[^[^a-m]^]+",
    ],
)
def test_operations_on_classes_agree_with_oniguruma(pattern: str, tmp_path: Path) -> None:
    oracle = Tokenizer.from_str(trained_json(True))
    oracle.pre_tokenizer = then_bytes(pre_tokenizers.Split(Regex(pattern), "isolated"))["pre_tokenizer"]
    assert_same_ids(saved(oracle, tmp_path), oracle, [*mixed_strings(200 * SCALE, ["々〆、中文Ab"]), "x" * 50000])


def bytes_only(**parts: Any) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def round_trip(folder: Path, text: str) -> str:
    _, (encoded,) = drive(folder, [{"text": text}])
    _, (decoded,) = drive(folder, [{"ids": encoded["ids"], "prompt_count": len(encoded["ids"])}])
    return decoded["text"]


@pytest.mark.parametrize(
    "members",
    [
        r"\s",
        r"\d",
        r"\p{L}",
        r"\p{N}",
        r"[\p{Lu}\p{Lm}\p{P}]",
        r"[\p{Ll}\p{M}\p{S}]",
        r"(?i:[stremvld])",
        r"\p{Han}",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    ],
)
def test_character_classes_agree_with_oniguruma(members: str, tmp_path: Path) -> None:
    text = "".join(every_character())
    keep_members = then_bytes(pre_tokenizers.Split(Regex(members), "removed", invert=True))["pre_tokenizer"]
    others = normalizers.Replace(Regex(members), "").normalize_str(text)
    ours = round_trip(saved(bytes_only(pre_tokenizer=keep_members), tmp_path), text)
    assert set(ours) == set(text) - set(others)


def test_nfc_agrees_on_every_character(tmp_path: Path) -> None:
    """Each one alone, decomposed, and between marks of the highest and the lowest class; then piles of marks."""
    characters = [
        c for c in every_character() if LONG or unicodedata.category(c) != "Lo" or unicodedata.decomposition(c)
    ]
    marks = [c for c in characters if unicodedata.combining(c)]
    rng = random.Random(4)
    parts = [f"{c} {unicodedata.normalize('NFD', c)} x\u0345{c}\u0334" for c in characters]
    parts += [rng.choice("aeouAωᄀ가か") + "".join(rng.choices(marks[:120] + marks, k=4)) for _ in range(5000)]
    parts += ["".join(rng.choices("\u1100\u1161\u11a7\u11a8\u11c2가각\u0b47\u0b3e\u0301", k=5)) for _ in range(2000)]
    nfc = normalizers.NFC()
    ours = round_trip(saved(bytes_only(normalizer=nfc), tmp_path), "\0".join(parts))
    assert ours.split("\0") == nfc.normalize_str("\0".join(parts)).split("\0")


def test_a_stream_releases_each_character_as_soon_as_it_is_whole() -> None:
    """Python's incremental decoder is the oracle. Byte fallback's tokens follow the three special ones."""
    data = "a\n é 語 👩‍👩‍👧 z".encode()
    _, (answer,) = drive(real_vocabulary("mistral"), [{"ids": [byte + 3 for byte in data]}])
    decoder = codecs.getincrementaldecoder("utf-8")()
    assert answer["deltas"] == [*(decoder.decode(bytes([byte])) for byte in data), ""]


@pytest.mark.parametrize("layout", ["llama2", "mistral-v3", "prefix-space"])
def test_plain_text_holds_no_special_token(layout: str, tmp_path: Path) -> None:
    """A user's text between a template's tokens encodes as it would if no special token were defined."""
    oracle = trained(**LAYOUTS[layout])
    folder = saved(oracle, tmp_path)
    description = json.loads(oracle.to_str())
    for token in description["added_tokens"]:
        if token["special"]:
            token["content"] = {"<s>": "<open>", "</s>": "<close>", "<n>": "<normal>"}[token["content"]]
    renamed = Tokenizer.from_str(json.dumps(description))
    texts = [f" {text} " for text in mixed_strings(300 * SCALE, ["<s>", "</s>", "<n>", "<l>", "e\u0301<n>"])]
    opening = "<s>e\u0301 a b <n>"
    start = len(opening.encode())
    requests = [{"text": f"{opening}{t} <n></s>", "plain_text": [[start, start + len(t.encode())]]} for t in texts]
    for text, answer in zip(texts, drive(folder, requests)[1], strict=True):
        assert answer["ids"] == renamed.encode(f"<open>e\u0301 a b <normal>{text} <normal><close>").ids, ascii(text)


def test_tokenizer_config_is_read_as_transformers_reads_it(tmp_path: Path) -> None:
    """Its added tokens and roles count. Its add_bos_token and add_eos_token do not."""
    from transformers import PreTrainedTokenizerFast

    oracle = trained(**LAYOUTS["prefix-space"])
    size = oracle.get_vocab_size()
    config = {
        "add_bos_token": True,
        "add_eos_token": True,
        "bos_token": "<s>",
        "eos_token": "<|end|>",
        "pad_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True, "normalized": False},
        "additional_special_tokens": ["<extra>"],
        "added_tokens_decoder": {
            str(size + 1): {"content": "<second>", "special": False, "normalized": False},
            str(size): {"content": "<first>", "special": True, "normalized": False},
            str(oracle.token_to_id("</s>")): {"content": "</s>", "special": True, "normalized": False, "rstrip": True},
        },
    }
    (saved(oracle, tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    texts = mixed_strings(200, ["<s>", "</s> ", "<|end|>", "<pad>", "<extra>", "<first>", "<second>"])
    expected = [theirs.encode(text) for text in texts]
    _, encoded = drive(tmp_path, [{"text": text, "add_special_tokens": True} for text in texts])
    assert [answer["ids"] for answer in encoded] == expected
    _, decoded = drive(tmp_path, [{"ids": ids, "skip_special_tokens": True} for ids in expected])
    assert [answer["text"] for answer in decoded] == [theirs.decode(ids, skip_special_tokens=True) for ids in expected]


def test_both_merge_spellings_and_a_windows_file(tmp_path: Path) -> None:
    oracle = trained(**LAYOUTS["prefix-space"])
    description = json.loads(oracle.to_str())
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same_ids(tmp_path, oracle, mixed_strings(200))


def hard_texts(size: int) -> dict[str, str]:
    """About `size` bytes each."""
    units = {
        "prose": PROSE,
        "one letter": "a",
        "capitals": "A",
        "spaces": " ",
        "spaces and newlines": " \n",
        "digits": "1234567890",
        "marks": "\u0301\u0323",
        "added tokens": "<s><|im_end|><|eot_id|>",
        "near misses": "<|reserved_special_token_",
    }
    texts = {kind: unit * (size // len(unit.encode())) + "x" for kind, unit in units.items()}
    return texts | {"one word": "".join(random.Random(5).choices("etaoinshrdlu", k=size))}


@pytest.mark.parametrize("name", ["qwen", "nemo", "mistral"])
def test_long_runs_match(name: str) -> None:
    folder = real_vocabulary(name)
    assert_same_ids(folder, reference(folder), list(hard_texts(10_000 * SCALE).values()))


@pytest.mark.parametrize("name", ["qwen", "nemo", "mistral", *(["llama3", "smollm2"] if LONG else [])])
def test_time_grows_in_step_with_the_text(name: str) -> None:
    """Quadratic work would take a hundred times as long. Caches and the heap's depth account for more than ten."""
    small, large, repeats = hard_texts(20_000 * SCALE), hard_texts(200_000 * SCALE), 3
    requests = [{"text": texts[kind], "count_only": True} for kind in small for texts in (small, large) * repeats]
    answers = iter(drive(real_vocabulary(name), requests)[1])
    for kind in small:
        runs = [next(answers) for _ in range(2 * repeats)]
        assert all(run["count"] for run in runs), kind
        short, long = (min(run["seconds"] for run in runs[first::2]) for first in (0, 1))
        print(f"{name}, {kind}: {len(large[kind].encode()) / long / 1e6:.1f} MB/s, {long / short:.1f} times as long")
        assert long < 25 * short, kind


def test_a_150k_vocabulary_loads_in_under_a_second() -> None:
    if b"__asan_init" in DRIVER.read_bytes():
        pytest.skip("a sanitizer's time is not the product's")
    loads = [drive(real_vocabulary("qwen"), [])[0] for _ in range(2)]
    seconds = min(load["seconds"] for load in loads)
    print(f"{loads[0]['vocab_size']} tokens in {seconds:.2f} s")
    assert loads[0]["vocab_size"] > 150_000
    assert seconds < 1


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_an_oversize_text_is_refused_early(name: str) -> None:
    """Twelve million spaces are also more than PCRE2 backs out of by default."""
    texts = [PROSE * 2000, "a" * 2_000_000]
    requests = [{"text": text, "max_tokens": bound, "count_only": True} for text in texts for bound in (0, 100)]
    _, (*answers, spaces) = drive(real_vocabulary(name), [*requests, {"text": " " * 12_000_000, "max_tokens": 100}])
    for whole, refused in zip(answers[::2], answers[1::2], strict=True):
        assert refused["error"] == spaces["error"] == "the text has more than 100 tokens"
        assert refused["seconds"] < whole["seconds"] / 2


def split_at(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def steps(key: str, *types: str) -> Json:
    return {"type": "Sequence", key: [{"type": name} for name in types]}


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("model.type", "Unigram", 'model: type "Unigram" is not supported'),
        ("model.type", "WordPiece", 'model: type "WordPiece" is not supported'),
        ("model.dropout", 0.1, '"dropout" is not supported'),
        ("model.continuing_subword_prefix", "##", '"continuing_subword_prefix" is not supported'),
        ("model.end_of_word_suffix", "</w>", '"end_of_word_suffix" is not supported'),
        ("normalizer", steps("normalizers", "NFC", "Lowercase"), 'normalizer: type "Lowercase" is not supported'),
        ("normalizer", {"type": "Precompiled"}, 'normalizer: type "Precompiled" is not supported'),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": " +"}}, "Replace: a Regex pattern is not supported"),
        ("pre_tokenizer", {"type": "Whitespace"}, 'pre_tokenizer: type "Whitespace" is not supported'),
        ("pre_tokenizer", steps("pretokenizers", "ByteLevel", "Digits"), "Digits: a step after ByteLevel is not"),
        ("pre_tokenizer", split_at(r"a|\w+"), r'the syntax at "\w+" is not supported'),
        ("pre_tokenizer", split_at("a*"), "a pattern that matches empty text is not supported"),
        ("pre_tokenizer", split_at("(a"), 'pattern "(a": missing closing parenthesis'),
        ("post_processor", {"type": "BertProcessing"}, 'post_processor: type "BertProcessing" is not supported'),
        ("decoder", {"type": "WordPiece"}, 'decoder: type "WordPiece" is not supported'),
        ("decoder", steps("decoders", "Fuse", "ByteFallback"), "ByteFallback: this order of steps is not supported"),
        ("decoder", None, "decoder: a tokenizer without one is not supported"),
        ("model", None, '"model" is missing'),
        ("model.vocab", {}, "vocab: it is empty"),
        ("model.vocab", {"a": 0, "b": 0}, '"a" and "b" both have id 0'),
        ("model.vocab", {"a": 2**31}, '"a": a token id must be an integer from 0 to'),
        ("model.merges", ["a b"], 'merges[0]: "ab" is not in the vocabulary'),
        ("model.merges", [["a"]], 'merges[0]: it must be "a b" or ["a", "b"]'),
        ("added_tokens", [{"content": 7}], 'added_tokens[0]: "content" is'),
        ("added_tokens", [{"content": "x" * 1025}], "is longer than 1024 bytes"),
        ("normalizer", steps("normalizers", *["NFC"] * 100), "normalizer: more than"),
    ],
)
def test_an_unsupported_or_broken_part_is_refused_by_name(
    part: str, value: object, message: str, tmp_path: Path
) -> None:
    description = json.loads(bytes_only().to_str())
    owner, _, key = part.rpartition(".")
    (description[owner] if owner else description)[key] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    done = subprocess.run([DRIVER, tmp_path], input="", capture_output=True, text=True, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith(f"{tmp_path}/tokenizer.json: ")
    assert message in line
