"""The chat page: what the server sends, and in the slow tests what Chromium makes of it."""

import json
import random
import re
import shutil

import pytest

from conftest import ROOT
from pictures import as_base64, data_url, encoded, photo, tiled_chat_model
from serving import serve

KEY = "the key"
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def server(command, tiny):
    models = tiny("llama", max_position_embeddings=32768), tiny("qwen2"), tiny("bert")
    names = [word for name in ("long", "short", "embedder") for word in ("--name", name)]
    with serve(command, *(model.folder for model in models), *names, device="cpu") as running:
        yield running


def test_the_page_is_the_programs_own_under_a_strict_policy(server):
    for file in (ROOT / "src/server/page").iterdir():
        response = server.request("/" if file.name == "index.html" else f"/page/{file.name}")
        assert response.text == file.read_text()
        assert response.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
    for path in "/page/", "/page/../models.h", "/other":
        assert server.request(path).status == 404


def test_only_the_pages_own_origin_is_let_in(server):
    own = f"127.0.0.1:{server.port}"
    for host, origin, status in [
        (own, f"http://{own}", 200),
        ("localhost:1", "http://localhost:1", 200),
        (own, "http://127.0.0.1:1", 403),
        (own, "null", 403),
        ("stranger.example", "http://stranger.example", 403),
    ]:
        assert server.request("/v1/models", headers={"Host": host, "Origin": origin}).status == status


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the page is driven through Playwright")
    if not shutil.which("chromium"):
        pytest.skip("Debian's chromium is not installed")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


class ChatPage:
    """The page in a browser. `more` is added to its requests, such as the choice that scripts a reply."""

    def __init__(self, context, port):
        from playwright.sync_api import expect

        self.page, self.expect, self.address = context.new_page(), expect, f"http://127.0.0.1:{port}/"
        self.more, self.sent, self.faults = {"choices": ["Fine."]}, [], []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on(
            "console", lambda line: re.search("Policy|Trusted", line.text) and self.faults.append(line)
        )
        self.page.route("**/*", self.pass_on)
        self.page.goto(self.address)
        self.find, self.press = self.page.locator, self.page.keyboard.press
        self.reply = self.find(".assistant").last

    def pass_on(self, route):
        if not route.request.url.startswith(self.address):
            self.faults.append(route.request.url)
            return route.abort()
        if body := route.request.post_data_json:
            self.sent.append(body)
        return route.continue_(post_data=body and body | self.more)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def finish(self):
        self.expect(self.reply).to_have_attribute("aria-busy", "false")

    def say(self, text):
        self.find("#prompt").fill(text)
        self.button("Send").click()
        self.finish()

    def configure(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            field = self.find(f"[name={name}]")
            field.select_option(value) if name in ("theme", "thinking") else field.fill(value)
        self.button("Save").click()

    def last_messages(self):
        return [message["content"] for message in self.sent[-1]["messages"]]


@pytest.fixture
def open_page(browser, server):
    """No page may throw, break its policy, or ask for anything elsewhere."""
    opened = []

    def open_one(port=server.port, context=None, **options):
        opened.append(ChatPage(context or browser.new_context(**options), port))
        return opened[-1]

    yield open_one
    for chat in opened:
        chat.page.context.close()
        assert not chat.faults


@pytest.mark.slow
def test_a_conversation_by_keyboard_alone(open_page, server):
    chat = open_page()
    chat.expect(chat.find("#model option")).to_have_text(["long", "short"])
    chat.page.keyboard.type("One")
    chat.press("Shift+Enter")
    chat.page.keyboard.type("Two\n")
    chat.expect(chat.reply).to_contain_text(re.compile(r"Fine\..*[\d.]+ tokens/s · \d+ tokens", re.S))

    chat.more = {"ignore_eos": True, "repetition_penalty": 2}
    chat.page.keyboard.type("Go on\n")
    chat.expect(chat.reply.locator(".text")).to_have_text(re.compile(r".{20}", re.S))
    assert chat.last_messages() == ["One\nTwo", "Fine.", "Go on"]
    chat.expect(chat.button("Stop")).to_be_visible()
    chat.press("Escape")
    chat.expect(chat.reply.locator("footer")).to_contain_text("Stopped")
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") < 32000

    chat.more = {"choices": ["Edited."]}
    chat.press("ArrowUp")
    chat.press("End")
    chat.page.keyboard.type(", briefly\n")
    chat.expect(chat.find(".assistant > .text")).to_have_text(["Fine.", "Edited."])
    chat.finish()
    chat.more = {"choices": ["Again."]}
    chat.press("Shift+Tab")
    chat.expect(chat.button("Regenerate")).to_be_focused()
    chat.press("Enter")
    chat.expect(chat.find(".assistant > .text")).to_have_text(["Fine.", "Again."])
    assert chat.last_messages() == ["One\nTwo", "Fine.", "Go on, briefly"]


@pytest.mark.slow
def test_chats_and_settings_are_kept_in_the_browser(open_page):
    chat = open_page()
    chat.configure(system="Be brief.", temperature="0", max_tokens="50", thinking="off", theme="dark")
    chat.find("#model").select_option("short")
    chat.say("First")
    wanted = {"model": "short", "temperature": 0, "max_tokens": 50, "enable_thinking": False}
    assert chat.sent[-1].items() >= wanted.items()
    assert chat.last_messages() == ["Be brief.", "First"]
    other = open_page(context=chat.page.context)
    other.find("#model").select_option("long")
    other.say("Second")
    chat.expect(chat.find("#chats .open")).to_have_text(["Second", "First"])

    chat.page.reload()
    chat.expect(chat.find("#messages .text")).to_have_text(["First", "Fine."])
    chat.expect(chat.find("#model")).to_have_value("short")
    chat.expect(chat.find("html")).to_have_css("color-scheme", "dark")
    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Delete First").click()
    chat.expect(chat.find("#welcome")).to_be_visible()
    chat.page.reload()
    chat.expect(chat.find("#chats .open")).to_have_text(["Second"])


@pytest.mark.slow
def test_a_full_context_leaves_out_the_oldest_messages(open_page, tiny):
    context = tiny("qwen2").model.config.max_position_embeddings
    chat = open_page()
    chat.find("#model").select_option("short")
    for letter in "xy":
        chat.say(letter * (context * 2 // 3))
    chat.expect(chat.reply).to_contain_text("the first 2 messages did not fit")
    chat.say("z" * context)
    chat.expect(chat.reply.get_by_role("alert")).to_contain_text("the context")
    chat.say("Hi")
    assert not any("z" in text for text in chat.last_messages())
    chat.expect(chat.reply.locator(".text")).to_have_text("Fine.")


@pytest.mark.slow
def test_a_reply_stays_text_and_its_reasoning_is_folded(open_page):
    chat = open_page(permissions=["clipboard-read"], **PHONE)
    markup = '<img src="x" onerror="document.title=1"><script>document.title=1</script>'
    code = f"{markup} # {'wide ' * 50}"
    text = f"{markup} [a](javascript:document.title=1) ![b]({chat.address}b.png)\n\n```python\n{code}\n```"
    deltas = [{"reasoning_content": markup}, *({"content": letter} for letter in text)]
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    chat.page.route("**/completions", lambda route: route.fulfill(body=events))
    chat.say(markup)
    chat.expect(chat.reply.get_by_role("alert")).to_contain_text("the connection was cut")
    chat.expect(chat.find(".reasoning")).to_be_hidden()
    chat.find("summary").click()
    chat.expect(chat.find(".reasoning")).to_have_text(markup)
    chat.expect(chat.find("#messages :is(img, script), #chats img")).to_have_count(0)
    chat.expect(chat.find("#messages a")).to_have_text(["b"])
    chat.find(".copy-code").click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == code
    assert (
        chat.page.evaluate("[...document.querySelectorAll('html, #scroller')].map(it => it.scrollWidth)")
        == [390] * 2
    )
    chat.expect(chat.find("nav")).to_be_hidden()
    chat.button("Conversations").tap()
    chat.button("New chat").tap()
    chat.expect(chat.find("nav")).to_be_hidden()
    chat.expect(chat.find("#welcome")).to_be_visible()


@pytest.mark.slow
def test_the_page_asks_for_the_key(open_page, command, tiny):
    with serve(command, tiny("llama").folder, "--api-key", KEY, device="cpu") as locked:
        chat = open_page(locked.port)
        chat.expect(chat.find("#notice")).to_contain_text("API key")
        chat.configure(key=KEY)
        chat.say("Hi")
        chat.expect(chat.reply.locator(".text")).to_have_text("Fine.")
        assert KEY not in chat.page.evaluate("JSON.stringify(localStorage)")
    chat.say("Anyone?")
    chat.expect(chat.reply.get_by_role("alert")).to_contain_text("cannot be reached")


RENDER = """async (texts) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  return texts.map((text) => {
    const container = document.createElement("div");
    renderMarkdown(container, text);
    return container.innerHTML.replace(/ (dir|title|target|rel)="[^"]*"/g, "");
  });
}"""
COPY = '</span><button class="copy-code">Copy</button></figcaption><pre><code>'
MARKDOWN = {
    "# A *b* #\r\ntext\nmore": "<h1>A <em>b</em></h1><p>text<br>more</p>",
    "***a*** **b *c*** ~~d~~": "<p><em><strong>a</strong></em> "
    "<strong>b <em>c</em></strong> <del>d</del></p>",
    "**Note:** *a **b** c* **重要**です": "<p><strong>Note:</strong> <em>a <strong>b</strong> c</em> "
    "<strong>重要</strong>です</p>",
    "snake_case_name, 2*3*4, a * b, **open": "<p>snake_case_name, 2*3*4, a * b, **open</p>",
    r"\*a\* ``b`*c*`` \(x_1 * y_1\) &lt;": r"<p>*a* <code>b`*c*</code> \(x_1 * y_1\) &lt;</p>",
    "[`a`](https://a.example/b_(c)) (https://a.example/d).": '<p><a href="https://a.example/b_(c)">'
    '<code>a</code></a> (<a href="https://a.example/d">https://a.example/d</a>).</p>',
    "3. a\n  - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "> a\n> > b\n\n* * *": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "t\n| a | b |\n|---|--:|\n| \\| | 2 |": '<p>t</p><div class="table"><table>'
    '<tr><th>a</th><th class="right">b</th></tr><tr><td>|</td><td class="right">2</td></tr></table></div>',
    "- ```\n  a\n\n   *b*\n  ```": f"<ul><li><figure><figcaption><span>{COPY}a\n\n *b*"
    "</code></pre></figure></li></ul>",
    "````md\n```\nunclosed": f"<figure><figcaption><span>md{COPY}```\nunclosed</code></pre></figure>",
}


@pytest.mark.slow
def test_markdown(open_page):
    rendered = open_page().page.evaluate(RENDER, list(MARKDOWN))
    assert dict(zip(MARKDOWN, rendered, strict=True)) == MARKDOWN


@pytest.mark.slow
def test_fuzzed_markdown_loses_no_text_and_makes_only_known_elements(open_page):
    pieces = [
        *"*_`~[]()!<>|#-\\\n\n  :&§§§",
        "```",
        "1. ",
        "- ",
        "> ",
        "|-|\n",
        "$$\n",
        "py\n",
        "javascript:",
        "https://a",
    ]
    chance = random.Random(0)
    texts = ["".join(chance.choices(pieces, k=chance.randrange(60))) for _ in range(4000)]
    texts += [piece * 20_000 for piece in (*pieces, "*a ", "[a](", "a* *", "\\(", "` ``")]
    known = "p br em strong del code a ul ol li blockquote hr div table tr th td"
    known += " figure figcaption span button pre"
    for text, html in zip(texts, open_page().page.evaluate(RENDER, texts), strict=True):
        assert set(re.findall(r"<(?!h\d)(\w+)", html)) <= set(known.split()), text
        assert all(link.startswith("https://") for link in re.findall(r'href="([^"]*)', html)), text
        assert html.count("§") >= text.count("§"), text


@pytest.mark.slow
def test_images_are_pasted_dropped_or_chosen(open_page, command, tmp_path):
    tiled_chat_model(tmp_path)
    small, large = encoded(photo(40, 30)), encoded(photo(3000, 300))
    deliver = """([kind, text]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(text), (it) => it.charCodeAt(0));
        data.items.add(new File([bytes], "a.png", {type: "image/png"}));
        const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
        document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
    }"""
    with serve(command, tmp_path, device="cpu") as running:
        chat = open_page(running.port)
        chat.page.evaluate(deliver, ["drop", as_base64(b"no image")])
        chat.expect(chat.find("#notice")).to_contain_text("is not an image")
        for count, (kind, file) in enumerate([("paste", small), ("drop", large)], 1):
            chat.page.evaluate(deliver, [kind, as_base64(file)])
            chat.expect(chat.find("#attached img")).to_have_count(count)
        chat.find("#files").set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": small})
        chat.button("Remove image 3").click()
        chat.say("")
        chat.expect(chat.reply).to_contain_text("Fine.")
        chat.page.reload()
        chat.expect(chat.find(".user img")).to_have_count(2)
        chat.say("And?")
        (first, second, _), _, question = chat.last_messages()
        assert (first["image_url"]["url"], question) == (data_url(small), "And?")
        assert second["image_url"]["url"].startswith("data:image/jpeg;")
        assert chat.find(".user img").last.evaluate("it => it.naturalWidth") == 2048
