// The Markdown that models write, as elements. HTML in it stays text, and an image is only a link.

import { copyButton, element } from "./elements.js";

const DEEPEST = 12; // quotes, lists and emphasis inside one another; the rest stays text

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])( +|$)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Each span is bounded, so that a text full of unmatched signs is not searched to its end from each of them.
const SPAN = new RegExp(
  [
    /(?<formula>\\\([^]{1,1000}?\\\)|\\\[[^]{1,2000}?\\\])/,
    /\\(?<escaped>[\\`*_~\[\]()#+\-.!|<>])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`][^]{0,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]*")?\)/,
    /(?<address>\bhttps?:\/\/[^\s<>"`*]{0,2000}[^\s<>"`*.,;:!?)\]'])/,
    /\*\*(?<strong>\S(?:[^]{0,1000}?\S)??)\*\*(?!\*)/,
    /(?<![\w*])\*(?<em>[^\s*](?:[^*]{0,1000}[^\s*])?)\*(?![\w*])/,
    /(?<!\w)_(?<underscored>[^\s_](?:[^_]{0,1000}[^\s_])?)_(?!\w)/,
    /~~(?<del>[^~]{1,1000})~~/,
  ].map((part) => part.source).join("|"),
  "g",
);

function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return element("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, children);
}

function span(found, depth) {
  const { formula, escaped, code, label, target, address, strong, em, underscored, del } = found.groups;
  if (formula ?? escaped) return formula ?? escaped;
  if (code) return element("code", {}, [code]);
  if (target) return link(target, label ? inline(label, depth + 1) : [target], found[0]);
  if (address) return link(address, [address], address);
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? em ?? underscored ?? del, depth + 1));
}

function inline(text, depth) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, found.index), span(found, depth));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

function indentation(line) {
  return line.length - line.trimStart().length;
}

function unindented(line, most) {
  return line.slice(Math.min(most, line.match(/^ */)[0].length));
}

function cells(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

class Blocks {
  constructor(lines, depth) {
    this.lines = lines;
    this.at = 0;
    this.depth = depth;
  }

  get line() {
    return this.lines[this.at];
  }

  takeWhile(test) {
    const start = this.at;
    while (this.at < this.lines.length && test(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  all() {
    const nodes = [];
    for (;;) {
      this.takeWhile((line) => !line.trim());
      if (this.at >= this.lines.length) return nodes;
      nodes.push((this.opener() ?? this.paragraph).call(this));
    }
  }

  // The method for the block that begins here, unless that is a paragraph.
  opener() {
    if (this.depth > DEEPEST) return undefined;
    if (FENCE.test(this.line)) return this.code;
    if (HEADING.test(this.line)) return this.heading;
    if (RULE.test(this.line)) return this.rule;
    if (QUOTE.test(this.line)) return this.quote;
    if (ITEM.test(this.line)) return this.list;
    if (this.line.includes("|") && TABLE_RULE.test(this.lines[this.at + 1] ?? "")) return this.table;
    return undefined;
  }

  inside(lines) {
    return new Blocks(lines, this.depth + 1).all();
  }

  paragraph() {
    const lines = [this.lines[this.at++], ...this.takeWhile((line) => line.trim() && !this.opener())];
    return element("p", { dir: "auto" }, inline(lines.join("\n"), 0));
  }

  // While an answer streams, its last block may have no end yet.
  code() {
    const [, indent, fence, language] = this.lines[this.at++].match(FENCE);
    const isEnd = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
    const text = this.takeWhile((line) => !isEnd(line)).map((line) => unindented(line, indent.length)).join("\n");
    this.at++;
    return element("figure", {}, [
      element("figcaption", {}, [element("span", {}, [language]), copyButton(text)]),
      element("pre", { tabIndex: 0 }, [element("code", {}, [text])]),
    ]);
  }

  heading() {
    const [, level, text] = this.lines[this.at++].match(HEADING);
    return element(`h${level.length}`, { dir: "auto" }, inline(text, 0));
  }

  rule() {
    this.at++;
    return element("hr");
  }

  quote() {
    const lines = this.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, this.inside(lines));
  }

  list() {
    const number = (line) => parseInt(line.match(ITEM)[2]);
    const start = number(this.line);
    const items = [];
    while (ITEM.test(this.line ?? "") && !RULE.test(this.line) && isNaN(number(this.line)) === isNaN(start)) {
      const first = this.lines[this.at++];
      const [marker, indent] = first.match(ITEM);
      const rest = this.takeWhile((line) => !line.trim() || indentation(line) > indent.length);
      const lines = [first.slice(marker.length), ...rest.map((line) => unindented(line, marker.length))];
      items.push(element("li", {}, this.inside(lines)));
    }
    return isNaN(start) ? element("ul", {}, items) : element("ol", { start }, items);
  }

  table() {
    const row = (line, tag) => element("tr", {}, cells(line).map((cell) => element(tag, {}, inline(cell, 0))));
    const head = row(this.line, "th");
    this.at += 2;
    const body = this.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"));
    return element("div", { className: "table" }, [element("table", {}, [head, ...body])]);
  }
}

export function markdown(text) {
  return new Blocks(text.split(/\r?\n/), 0).all();
}
