"""Crawl a site with one join that grows as links are found.

The fork starts with a single branch. Each branch adds another for every link on its page, `identity` drops
the pages that the join has seen, and the join closes when the last branch ends without adding any.

    python examples/crawler.py      # serves a small site on 127.0.0.1, and crawls it
"""

import asyncio
import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import urldefrag, urljoin, urlsplit
from urllib.request import ProxyHandler, build_opener

from asyncflow import Machine, Retry, Runtime, add_branch, fork


@dataclass(frozen=True)
class Page:
    url: str
    status: int
    links: list[str]


crawler = Machine[str, dict[str, int]]("crawler")


def address(url: str) -> str:
    """`/docs` and `/docs#install` are one page."""
    return urldefrag(url).url


@crawler.task(retry=Retry(attempts=3, on=OSError), timeout=30)
def fetch(url: str) -> Page:
    # A plain function runs in a worker thread, so it may block.
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
            links = re.findall(r'href="([^"]*)"', response.read().decode())
            return Page(url, response.status, [urljoin(url, link) for link in links])
    except HTTPError as error:
        with error:
            return Page(url, error.code, [])


@crawler.task
async def visit(url: str, site: str) -> tuple[str, int]:
    page = await fetch(address(url))
    for link in page.links:
        if link.startswith(site):
            add_branch(visit, link, site)  # takes effect only if this branch succeeds
    return urlsplit(page.url).path, page.status


@crawler.state
async def crawl(site: str) -> dict[str, int]:
    """The HTTP status of each page under `site`, a URL that ends in a slash."""
    return dict(sorted(await fork(visit, [site], site, identity=address, limit=4)))


LINKS = {
    "/": ["docs", "blog", "#top"],
    "/docs": ["/", "docs/forks", "docs/timers", "docs#install"],
    "/docs/forks": ["timers", "/docs"],
    "/docs/timers": ["forks#limits"],
    "/blog": ["blog/launch", "/docs/forks"],
    "/blog/launch": ["/pricing"],  # a broken link
}


class Site(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path not in LINKS:
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(f'<a href="{link}">{link}</a>' for link in LINKS[self.path]).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def local_site() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
            thread.join()


async def main(site: str) -> None:
    async with Runtime(crawler, store="memory://") as runtime:
        for path, status in (await runtime.run(crawler, site)).items():
            print(status, path)


if __name__ == "__main__":
    with local_site() as url:
        asyncio.run(main(url))
