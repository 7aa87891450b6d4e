"""Finds where the sentences of a caption end. The dot of "St." or "Mr." does not end one."""

import regex

STOPS = tuple(".!?؟।。！？")
# The dot after a single letter that itself follows a dot, as in "u.s.", is left alone.
_STOP = regex.compile(r"(?<!\.\p{L})[.!?؟](?=[.!?\"'”’]*(?:\s|$))|[।。！？]")
_WORD_BEFORE = regex.compile(r"(?r)(?<![\w'’-])\p{L}+")
_WORD_AFTER = regex.compile(r"\W*(\w+)")

# A name usually follows these abbreviations, so a capital after them says nothing.
_BEFORE_A_NAME = regex.compile(
    r"(?i:mr|mrs|ms|mx|dr|prof|rev|fr|sr|jr|st|ste|mt|capt|cpt|col|gen|lt|sgt|gov|sen|pres|vs"
    r"|hr|mme|mlle|sra|srta|bzw)|\p{Lu}"  # the last is an initial
)
_SENTENCE_OPENER = regex.compile(r"(?i)an?|the|it|its|there|he|she|they|this|these|his|her|no")
# These end a sentence only if a capital follows.
_ORDINARY = regex.compile(
    r"(?i)ave|blvd|rd|str|ct|ln|hwy|sq|apt|dept|univ|inc|ltd|co|corp|bros|etc|approx|ca|esp|incl"
    r"|ft|lbs?|oz|tsp|tbsp"
)
_BEFORE_A_NUMBER = regex.compile(r"(?i)nos?|nr|fig|vol|pp?|jan|feb|mar|apr|aug|sept?|oct|nov|dec")


def split_sentences(caption: str) -> list[tuple[str, str]]:
    """Returns each sentence with the stop that comes before it, which is "" for the first."""
    sentences, stop, start = [], "", 0
    for mark in _STOP.finditer(caption):
        if mark[0] != "." or not _is_abbreviation(caption, mark.start()):
            sentences.append((stop, caption[start : mark.start()]))
            stop, start = mark[0], mark.end()
    return [*sentences, (stop, caption[start:])]


def _is_abbreviation(caption: str, dot: int) -> bool:
    """Whether the dot at this position only shortens the word before it."""
    before = _WORD_BEFORE.match(caption, endpos=dot)
    after = _WORD_AFTER.match(caption, dot) if before else None
    if not before or not after:
        return False
    word, following = before[0], after[1]
    if _BEFORE_A_NAME.fullmatch(word):
        return not _SENTENCE_OPENER.fullmatch(following)
    if _ORDINARY.fullmatch(word):
        return not following[0].isupper()
    return following[0].isdigit() and _BEFORE_A_NUMBER.fullmatch(word) is not None
