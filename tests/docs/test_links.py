from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.markdown import PAGES, PROJECT, anchors, links


@pytest.mark.parametrize("page", [*PAGES, PROJECT / "tests/released/README.md"], ids=lambda page: page.stem)
def test_relative_links_and_their_anchors_resolve(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {PROJECT / urlsplit(link).path for link in links(readme)}
