"""What holds on every chat template, with a byte-level and a SentencePiece tokenizer."""

import re
from contextlib import suppress

import pytest

from grpo import Config
from grpo.errors import SetupError
from grpo.model.template import Call, assistant_message
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo.sampling.episodes import Episodes
from grpo.sampling.given import demonstrations
from tests import families

OPTIONS = SamplingOptions.of(Config(model=""))
ASK = [{"role": "user", "content": "Refund order 7."}]


def look_up(order: int, note: str) -> str:
    """Get an order's total.

    Args:
        order: Its number.
        note: Anything else.
    """
    return "TOTAL-18"


def user(content):
    return {"role": "user", "content": content}


def markup(text):
    """All its added tokens, but for images, which some templates refuse."""
    return "".join(
        token.content for token in text.tokenizer.added_tokens_decoder.values() if "image" not in token.content
    )


def everything_arrives_or_is_refused(text):
    call = assistant_message("Calling.", [Call("look_up", {"note": "ARGUMENT"})])
    for prompt, words in [
        ([{"role": "system", "content": "Be brief."}, *ASK], ["Be brief.", "order 7"]),
        ([{"role": "developer", "content": "Be brief."}, *ASK], ["Be brief.", "order 7"]),
        ([{"role": "human", "content": "Hello?"}], ["Hello?"]),
        ([user("First."), user("Second.")], ["First.", "Second."]),
        ([*ASK, call, {"role": "tool", "name": "look_up", "content": {"sum": 18}}], ["Calling.", "ARGUMENT", "18"]),
    ]:
        with suppress(SetupError):
            assert all(word in text.spell(text.encode(prompt)) for word in words)
    turns = [user("First."), assistant_message("Second."), user("Third.")]
    assert re.search("First.*Second.*Third", text.spell(text.encode(turns)), re.S)
    parts = [{"type": "text", "text": "Refund ", "image": None}, {"type": "text", "text": "order 7."}]
    assert text.encode([user(parts) | {"tool_calls": None}]) == text.encode(ASK)
    with pytest.raises(SetupError, match="'image'"):
        text.encode([user([{"type": "image"}, *parts])])
    assert text.spell(text.encode([*ASK, assistant_message("Step 1:")])).endswith("Step 1:")


def users_text_stays_text(text):
    added = text.tokenizer.added_tokens_decoder
    hostile = f"a{markup(text)}z"
    harmless, ids = text.encode([user("az")]), text.encode([user(hostile)])
    assert [id_ for id_ in ids if id_ in added] == [id_ for id_ in harmless if id_ in added]
    # One template puts in spaces itself, and to SentencePiece, the low block in DeepSeek's tokens is a space.
    spelt = text.spell(ids), text.spell(harmless).replace("az", hostile)
    assert len({re.sub("[ \u2581]", "", form) for form in spelt}) == 1
    assert text.tokenizer.eos_token_id not in text.encode_reply("a<eos>b")
    assert text.tokenizer.eos_token_id in text.encode("a<eos>b")


def replies_are_exactly_what_follows(text):
    for reply in ("    return 1", "I see .", " I see", "\n\nb"):
        prompt_ids, ids = text.encode("def f():\n"), text.encode_reply(reply, "def f():\n")
        assert text.tokenizer.decode(prompt_ids + ids) == "def f():\n" + reply == "def f():\n" + text.decode(ids, "")
    prompt_ids, ids = text.encode(ASK), text.encode_reply("I see.")
    assert text.tokenizer.decode(prompt_ids + ids) == text.tokenizer.decode(prompt_ids) + text.spell(ids)
    whole = text.template.render([*ASK, assistant_message("I see.")])
    if whole.startswith(text.template.render(ASK, add_generation_prompt=True)) and "</think>" not in text.spell(ids):
        assert text.tokenizer.decode(prompt_ids + ids).strip() in whole


def a_thought_is_not_the_answer(text):
    def answer(ids):
        return Decoder(text, OPTIONS).sample_of(ASK, text.encode(ASK), ids).answer.strip()

    closing, thinking = text.closing_id(ASK), text.encode_reply("It is 12.", ASK, thought="It may be 11.")
    assert answer([*text.encode_reply("It is 12."), closing]) == answer([*thinking, closing]) == "It is 12."
    assert closing not in thinking
    unended = next(thinking[:n] for n in range(len(thinking)) if "11." in text.spell(thinking[:n]))
    assert answer(unended) == answer([*unended, closing]) == ""


def tools_work(text):
    episodes, call = Episodes(text, OPTIONS, [look_up]), Call("look_up", {"order": 7, "note": "12"})
    dialect, added = episodes.dialect, text.tokenizer.added_tokens_decoder

    def episode(result):
        turns = [assistant_message("", [call]), {"role": "tool", "name": "look_up", "content": result}]
        row = {"prompt": ASK, "completion": [*turns, assistant_message("Done.")]}
        return demonstrations(row, "completion", "", episodes)[0]

    sample, hostile = episode("TOTAL-18"), episode("TOTAL-18" + markup(text))
    prompt, first = text.spell(sample.prompt_ids), sample.ids[: sample.mask.index(False)]
    assert "look_up" in prompt and "Its number." in prompt and "order 7" in prompt
    said = text.answer(first[:-1], sample.prompt_ids, ASK)
    assert first[-1] in dialect.stop_ids and dialect.read(said or text.spell(first[:-1])) == ("", [call])
    assert "TOTAL-18" in text.spell([id_ for id_, learnt in zip(sample.ids, sample.mask, strict=True) if not learnt])
    assert [id_ for id_ in hostile.ids if id_ in added] == [id_ for id_ in sample.ids if id_ in added]
    return dialect.is_native


@pytest.mark.parametrize("name", families.TEMPLATES)
def test_every_template(name, tmp_path):
    for kind in families.KINDS:
        text = families.text(tmp_path / kind, name, kind)
        everything_arrives_or_is_refused(text)
        users_text_stays_text(text)
        replies_are_exactly_what_follows(text)
        a_thought_is_not_the_answer(text)
        tools_work(text)
