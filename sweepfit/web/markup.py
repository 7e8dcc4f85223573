"""HTML that needs no script. Text is escaped as the tree is written, so a name from a file cannot become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring


def tag(selector: str, content: str | Sequence[Element] = (), **attributes: object) -> Element:
    name, *classes = selector.split(".")
    element = Element(name, {key: str(value) for key, value in (attributes | {"class": " ".join(classes)}).items()})
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(content)
    return element


def bullets(lines: Iterable[str]) -> Element:
    return tag("ul.bullets", [tag("li", line) for line in lines])


def to_html(*elements: Element) -> str:
    return "".join(tostring(element, "unicode", "html") for element in elements)
