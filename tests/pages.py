"""Reads a `report.html` as a person would, without a browser."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from steadytune_trainer.cli import report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self._builder = html, TreeBuilder()
        self.feed(html.strip())
        self.root = self._builder.close()
        self.state = self.root.findtext(".//h1/span")
        self.flaws = [each.text for each in self.root.iterfind(".//p[@class='flaw']")]

    @classmethod
    def of(cls, folder):
        assert report.main(folder, [], None) == 0
        return cls((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def section(self, title):
        return self.root.find(f".//section[h2='{title}']")

    def text(self, title):
        return " ".join(self.section(title).itertext())

    def rows(self, title):
        return [["".join(cell.itertext()) for cell in row] for row in self.section(title).find(".//tbody")]

    def figures(self):
        return {each[0].text: each[1].text for each in self.root.find(".//dl")}

    def split(self):
        return {each[0].tail: each[1].text for each in self.section("Where the time went").iter("li")}
