"""Uses the page as a person would, and reads what it has drawn."""

from urllib.parse import urlsplit

from .support import eventually

_SPOT = """(label) => {
    const { model: { camera }, timeline } = app;
    const box = timeline.surface.canvas.getBoundingClientRect();
    for (const { group, lanes, top } of timeline.near)
        for (const item of group ? [] : [...lanes[0].items, ...lanes[0].open]) {
            const [from, to] = [Math.max(item.start, camera.start), Math.min(item.end, camera.end)];
            const y = top + item.depth * 17 + 9 - timeline.scroller.scrollTop;
            if (item.label === label && item.count === 1 && from < to)
                return [box.x + camera.x((from + to) / 2), box.y + y];
        }
}"""


class Tab:
    def __init__(self, page, url):
        self.page = page
        page.goto(url)
        query = "?" * ("?" in url) + urlsplit(url).query
        page.evaluate(f"async () => {{ window.app = (await import('./main.js{query}')).app }}")

    def read(self, expression):
        return self.page.evaluate(
            f"(({{ model, timeline, model: {{ camera }} }}) => {expression})(app)"
        )

    def until(self, expression):
        return eventually(lambda: self.read(expression), expression)

    def shows(self, selector, text):
        self.page.locator(selector, has_text=text).first.wait_for()

    def box(self, selector):
        """Found and measured at once, since the panels are drawn anew with each summary."""
        return self.until(f"""{{
            const found = document.querySelector({selector!r});
            return found?.checkVisibility() && found.getBoundingClientRect().toJSON();
        }}""")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def settle(self):
        """Two animation frames, so that what was done has been drawn."""
        self.page.evaluate(
            "new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))"
        )

    def spot(self, label):
        """Where an activity is drawn, once it is."""
        self.settle()
        return eventually(lambda: self.page.evaluate(_SPOT, label), label)

    def drag(self, x, y, to_x):
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(to_x, y, steps=3)
        self.page.mouse.up()
        self.settle()

    def pixel(self, x, y):
        return self.read(f"""{{
            const {{ canvas, context }} = timeline.surface, box = canvas.getBoundingClientRect();
            return [...context.getImageData({x} - box.x, {y} - box.y, 1, 1).data];
        }}""")
