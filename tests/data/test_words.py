import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captioning.data import tokenizers
from captioning.data.tokenizers import detokenize, has_words, tokenize
from captioning.data.vocabulary import END, SPECIALS, UNKNOWN, Vocabulary


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ('A MAN\'s "red" t-shirt, (wet).', "a man 's red t-shirt ( wet )"),
        ("It isn’t 3.5 m\r\nhigh\u2028up…", "it is n't 3.5 m high up"),
        (unicodedata.normalize("NFD", "Größere Bäume!"), "größere bäume"),
        ("एक लड़की किताब पढ़ती है।", "एक लड़की किताब पढ़ती है"),
        ("一只猫在iPad上。", "一 只 猫 在 ipad 上"),
        ("At -5, −3.5 or –2 (-.5) on 10-15 May - 7", "at -5 -3.5 or -2 ( -.5 ) on 10-15 may 7"),
        ("Cannot, gonna B52.", "can not gon na b52"),
        ("<start> an <unk> ends ... <end>", "an unk ends"),
        ("$12.50, 40% off [24/7] at B&B & b&b", "$ 12.50 40 % off [ 24/7 ] at b&b & b & b"),
    ],
)
def test_tokens(caption, words):
    assert tokenize(caption) == words.split()


def test_unspaced_text_is_joined_again():
    assert detokenize(tokenize("一只猫 and a dog")) == "一只猫 and a dog"


@given(st.text())
def test_a_caption_with_words_has_tokens_and_none_is_special(caption):
    words = tokenize(caption)
    assert words or not has_words(caption)
    assert all(word.split() == [word] and word not in SPECIALS for word in words)


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1), min_size=1), st.integers(1, 4))
def test_a_vocabulary_keeps_exactly_the_common_words(captions, min_count):
    texts, every = [" ".join(words) for words in captions], [w for words in captions for w in words]
    vocabulary = Vocabulary.build(texts, min_count, 100)
    common = {word for word in every if every.count(word) >= min_count} or set(every)
    assert set(vocabulary.words) == common | set(SPECIALS)
    assert vocabulary.words == Vocabulary.build(texts[::-1], min_count, 100).words
    for words in captions:
        assert vocabulary.decode(vocabulary.encode(words, 999)) == [w for w in words if w in common]


def test_a_cut_caption_has_no_end():
    vocabulary = Vocabulary(["a"])
    assert vocabulary.encode(["a", "b"], 3) == [4, UNKNOWN, END]
    assert vocabulary.encode(["a"] * 3, 3) == [4, 4, 4, END]
    assert vocabulary.encode(["a"] * 200, 3) == [4, 4, 4]


@pytest.mark.parametrize(
    "text",
    [
        "A man's dog on a beach.",
        "Joe's cat doesn't watch TV with Ann.",
        "It costs $5 (or 10% less) and I'm sure.",
        "Élodie läuft mit dem Hund.",
        "一只狗在沙滩上。",
        "สุนัขวิ่ง",
        "The heart is normal. No fluid! Is it 3.5? It is -5 there.",
        "一只狗。它在跑。",
        "एक लड़की है। वह पढ़ती है।",
    ],
)
def test_a_sentence_comes_back_as_it_was_written(text):
    spellings = tokenizers.usual_spellings([text, "A Dog On A Beach", *["a dog on a beach"] * 2])
    assert tokenizers.sentence(tokenizers.tokenize_with_stops(text), spellings) == text


@given(st.text('ab5 .!?,"-。狗'))
def test_stops_are_not_scored(caption):
    learnt = tokenizers.tokenize_with_stops(caption)
    assert not {*learnt[:1], *learnt[-1:]} & {*tokenizers.STOPS}
    assert tokenize(detokenize(learnt)) == tokenize(
        detokenize(tokenizers.scored(learnt, "characters"))
    )


def test_a_stop_that_the_model_lacks_is_no_unknown_word():
    assert Vocabulary(["a"]).split("A. The U.S. flag") == ["a", "the", "u.s", "flag"]
    assert Vocabulary(["."]).split("A. The U.S. flag") == ["a", ".", "the", "u.s", "flag"]


@pytest.mark.parametrize(
    ("caption", "learnt"),
    [
        ("Mr. Bean visits St. Paul's. It rains.", "mr bean visits st paul 's . it rains"),
        ("a st. bernard and dr. who", "a st bernard and dr who"),
        (
            "John F. Kennedy on Main St. The crowd waves",
            "john f kennedy on main st . the crowd waves",
        ),
        ("Bus no. 5 on Park Ave. at night", "bus no 5 on park ave at night"),
        (
            "Pens, etc. Books too. She says no. Dogs bark",
            "pens etc . books too . she says no . dogs bark",
        ),
        (
            "He came 1st. Fans cheer the best. Flags fly",
            "he came 1st . fans cheer the best . flags fly",
        ),
    ],
)
def test_an_abbreviation_ends_no_sentence(caption, learnt):
    assert tokenizers.tokenize_with_stops(caption) == learnt.split()
