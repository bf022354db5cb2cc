"""Open every page of the built docs in a browser: python tests/check_site.py _docs"""

import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from helpers import browser_page

INSPECT = """() => ({
    links: [...document.querySelectorAll("a[href]")].map(link => link.href),
    ids: [...document.querySelectorAll("[id]")].map(element => element.id),
    broken: [...document.images].filter(image => !image.naturalWidth).map(image => image.src),
    text: document.querySelector("main").innerText,
})"""


def problems(site):
    pages = {}
    with browser_page() as page:
        page.route(re.compile("^https?:"), lambda route: route.abort())
        for path in sorted(site.resolve().rglob("*.html")):
            page.goto(path.as_uri())
            pages[path] = page.evaluate(INSPECT)
    print(f"Opened {len(pages)} pages")
    if not pages:
        yield "the site has no pages"
    for path, found in pages.items():
        yield from (f"{path.name}: missing picture {source}" for source in found["broken"])
        yield from (
            f"{path.name}: raw directive {text}"
            for text in re.findall(r"^(?:#\| ?\w+|:::).*", found["text"], re.MULTILINE)
        )
        for link in (link for link in map(urlsplit, set(found["links"])) if link.scheme == "file"):
            target = Path(unquote(link.path))
            if not target.exists() or (link.fragment and unquote(link.fragment) not in pages[target]["ids"]):
                yield f"{path.name}: broken link {target.name}#{link.fragment}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or 0)
