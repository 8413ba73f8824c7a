"""The chat page in Chromium. With QCANDLE_SCREENSHOTS set to a folder, some tests leave a picture there."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from support.formats import ANSWER
from support.packages import imported, missing
from support.serving import KEY

pytestmark = pytest.mark.slow

MARKDOWN = """Let me lay it out.
</think>

## A plan

Use **bold**, *italics*, `a < b` and [a link](https://example.com/a_(b)). 2 * 3 * 4 and snake_case_name stay.

1. First
   - inner
2. Second

```python
def f(x):
    return "<b>" * x  # a line that is long enough to need scrolling on a phone, and then some more
```

| Name | Size |
| --- | --- |
| a | 1 |

> Quoted."""
HOSTILE = [
    '<img src="/loaded.png" onerror="window.ran = 1">',
    "<script>window.ran = 1</script>",
    "![picture](http://127.0.0.1:9/loaded.png)",
    "[click](javascript:window.ran=1)",
    '<style>body { display: none }</style><iframe src="/loaded"></iframe>',
    "```<img src=/loaded.png>\n</code></pre><img src=/loaded.png>\n```",
    ">" * 300 + " deep",
]
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        missing("chromium")
    with imported("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def expect():
    expecting = imported("playwright.sync_api").expect
    expecting.set_options(timeout=60_000)
    return expecting


@pytest.fixture
def visit(browser, server):
    contexts = []
    faults = []

    def visiting(stored=None, path="/", **settings):
        stored = {"qcandle.settings": {"version": 1, "key": KEY}} if stored is None else stored
        entries = [{"name": name, "value": json.dumps(value)} for name, value in stored.items()]
        state = {"origins": [{"origin": server.address, "localStorage": entries}]}
        contexts.append(browser.new_context(storage_state=state, **settings))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: faults.append(sent.url) if "loaded" in sent.url else None)
        page.on("request", lambda sent: None if sent.url.startswith(server.address) else faults.append(sent.url))
        page.goto(server.address + path)
        return page

    yield visiting
    for context in contexts:
        context.close()
    assert faults == []


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_role("button", name="Send").click()


def finished(page, count=1):
    page.get_by_role("button", name="Regenerate").nth(count - 1).wait_for()
    return page.locator(".assistant .text").last


def picture(page, name):
    if folder := os.environ.get("QCANDLE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_markdown_a_folded_thought_and_the_rate(server, visit, expect):
    server.will_say(MARKDOWN)
    page = visit(permissions=["clipboard-read", "clipboard-write"], viewport={"width": 1100, "height": 800})
    page.keyboard.type("Two")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("lines")
    page.keyboard.press("Enter")
    text = finished(page)
    assert "user\nTwo\nlines<|im_end|>" in server.prompts[-1]
    found = {tag: text.locator(tag).all_inner_texts() for tag in ("h2", "strong", "em", "ol ul", "td", "blockquote")}
    assert list(found.values()) == [["A plan"], ["bold"], ["italics"], ["inner"], ["a", "1"], ["Quoted."]]
    expect(text.get_by_role("link")).to_have_attribute("href", "https://example.com/a_(b)")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.get_by_text("Let me lay it out.")).to_be_hidden()
    page.get_by_text("Thoughts").click()
    expect(page.get_by_text("Let me lay it out.")).to_be_visible()
    text.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith('def f(x):\n    return "<b>"')
    picture(page, "light")


def test_nobodys_text_becomes_markup_or_loads_anything(server, visit):
    hostile = "\n\n".join(HOSTILE)
    server.will_say(f"{hostile}\n</think>\n\n{hostile}")
    page = visit(bypass_csp=True)  # so that this tests the page, and not its second guard
    send(page, hostile)
    text = finished(page)
    assert page.locator("body :is(img, script, style, iframe)").count() == 0
    assert text.locator("a").evaluate_all("all => all.map(a => a.protocol)") == ["http:"]
    assert (HOSTILE[0] in text.inner_text(), page.evaluate("window.ran")) == (True, None)
    assert "default-src 'none'" in page.request.get(server.address).headers["content-security-policy"]


def test_an_answer_streams_and_can_be_stopped(server, visit, expect):
    def slowly_for_ever(_, logits):
        time.sleep(0.02)
        logits[ord("a")] += 1000
        return logits

    server.will_say(slowly_for_ever)
    page = visit({"qcandle.settings": {"version": 1, "key": KEY, "reasoning_effort": "none"}})
    send(page, "Go on")
    expect(page.locator(".assistant .text")).to_contain_text("aaaaa")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    assert "aaaaa" in finished(page).inner_text()
    expect(page.locator(".figures")).to_contain_text("stopped")
    page.wait_for_function("async () => (await (await fetch('health')).json()).requests === 0")


def test_regenerate_edit_reload_and_delete(server, visit, expect):
    server.will_say(*(f"Hm.\n</think>\n\n{word}" for word in ("one", "two", "three", "four")))
    page = visit()
    send(page, "first")
    finished(page)
    send(page, "second")
    finished(page, 2)
    page.get_by_role("button", name="Regenerate").last.click()
    expect(page.locator(".assistant .text")).to_have_text(["one", "three"])
    assert "two" not in server.prompts[-1]
    finished(page, 2)
    page.get_by_role("button", name="Regenerate").first.click()  # it asks first, and is told no
    expect(page.locator(".assistant .text")).to_have_text(["one", "three"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("changed")
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_have_text(["changed", "four"])
    finished(page)
    page.reload()
    expect(page.locator(".text")).to_have_text(["changed", "four"])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".text")).to_have_count(0)
    page.get_by_role("button", name='Delete "changed"').click()
    page.reload()
    expect(page.locator("#chats li")).to_have_count(0)


def test_the_key_and_the_settings(server, visit, expect):
    server.will_say(ANSWER)
    page = visit({}, color_scheme="dark")
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.keyboard.type(KEY)
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Most tokens": "77"}.items():
        page.get_by_label(label).fill(value)
    picture(page, "settings")
    page.get_by_role("button", name="Done").click()
    expect(page.get_by_label("Model")).to_have_value("talker")
    send(page, "hi")
    finished(page)
    assert [server.options[-1][name] for name in ("temperature", "max_tokens", "top_k")] == [0, 77, None]
    assert server.prompts[-1].startswith("<|im_start|>system\nBe brief.")


def test_a_failure_is_explained_and_costs_no_text(visit, expect):
    page = visit()
    send(page, "x" * 9000)
    expect(page.get_by_role("alert")).to_contain_text("This chat is too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 9000)
    page.context.set_offline(True)
    send(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("article")).to_have_count(0)


def test_a_stored_conversation_on_a_dark_phone(server, visit, expect):
    server.will_say(MARKDOWN)
    stored = json.loads(Path(__file__).with_name("page_v1.json").read_text(encoding="utf-8"))
    page = visit(stored, viewport={"width": 360, "height": 740}, is_mobile=True, has_touch=True, color_scheme="dark")
    expect(page.get_by_role("navigation")).to_be_hidden()
    page.get_by_role("button", name="Chats").tap()
    page.get_by_role("button", name="What is 2 + 2?", exact=True).tap()
    expect(page.locator(".assistant strong")).to_have_text("4")
    send(page, "More?")
    finished(page, 2)
    assert all(text in server.prompts[-1] for text in ("Be stored.", "Maybe 5? No.", "It is **4**."))
    assert page.evaluate("[document.documentElement, scroller].map(each => each.scrollWidth)") == [360, 360]
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(27, 26, 25)"
    picture(page, "phone")
