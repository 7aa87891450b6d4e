"""Removes formatting from captions that were copied from a web page, an editor or a terminal."""

import html
import re

_BLOCKS = "p|div|br|hr|ul|ol|li|h[1-6]|blockquote|figure|figcaption|table|tr|td|pre|html|body"
_INLINE = "a|b|i|u|em|strong|span|font|small|big|sub|sup|mark|code|cite|q|abbr|img|o:p"
_ATTRIBUTES = r"""(?:\s++[\w:-]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++))*+"""
# Only HTML's own tags are matched, so that "x < 3", <unk> and <start> stay as they are.
_TAG = re.compile(rf"</?(?:(?P<block>{_BLOCKS})|{_INLINE}){_ATTRIBUTES}\s*+/?>", re.I)
# A lone <b> may be what the picture shows. These tags are sure signs of formatting.
_SURE_TAG = re.compile(r"</.*|.*[=/].*|<(?:p|br|hr|li)\s*>", re.I | re.S)
_ENTITY = re.compile(r"&#?\w{1,32};")
_PHRASE = re.compile(r"\[/EN#\d+\S* ([^][]*)\]")  # an annotated phrase in Flickr30k Entities
_MARKDOWN_BOLD = re.compile(r"(?<![\w*])\*\*(\w[^*]*+)\*\*")
_BBCODE = re.compile(r"\[(b|i|u|url|color|size)(?:=[^][]*+)?\]([^][]*+)\[/\1\]", re.I)
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|\x00")  # a terminal's colour code, or padding
_ANY_SIGN = re.compile(r"[<&*\[\x00]")
_UNKNOWN = re.compile(r"""</?(?!unk>)[A-Za-z|][^<>]{0,80}>|\{\s*["']|\[/""")


def plain_text(caption: str) -> str:
    """Returns the caption as a reader would see it. Each HTML paragraph becomes a line."""
    if not _ANY_SIGN.search(caption):
        return caption
    caption = _ENTITY.sub(lambda entity: html.unescape(entity[0]), caption)
    if any(_SURE_TAG.fullmatch(tag[0]) for tag in _TAG.finditer(caption)):
        caption = _TAG.sub(lambda tag: "\n" if tag["block"] else "", caption).strip()
    caption = _PHRASE.sub(r"\1", caption)
    caption = _MARKDOWN_BOLD.sub(r"\1", caption)
    caption = _BBCODE.sub(r"\2", caption)
    return _INVISIBLE.sub("", caption)


def has_unknown_markup(caption: str) -> bool:
    """Whether the caption holds markup that `plain_text` does not remove, such as XML or JSON."""
    return _UNKNOWN.search(caption) is not None
