// What Markdown has within a line, and the colours of code.

/** Strings among the children become text nodes. */
export function element(tag, children = [], className = "") {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) node.append(child);
  return node;
}

// Every repetition that can fail is bounded, so that no reply takes quadratic time.
const SPANS = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{0,2000}?[^`])\k<ticks>(?!`)/,
    /(?<math>\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]|\$\$.{1,500}?\$\$)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<address>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,:;!?'"*_~\]]))/,
    /(?<newline>\n|<br ?\/?>)/,
    /&(?<entity>amp|lt|gt|quot|nbsp);/,
    /(?<marks>\*+|_+|~~+)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\u00a0" };
const MAX_OPEN_MARKS = 16;

// An image is a link too: fetching it would tell its host what the model put in the address.
function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return Object.assign(element("a", children), { href: target, title: target, target: "_blank", rel: "noreferrer" });
}

function span({ 0: source, groups: it }) {
  if (it.code) return element("code", [it.code.replace(/^ ([^]+) $/, "$1")]);
  if (it.target) return link(it.target, inline(it.label || it.target), source);
  if (it.address ?? it.bare) return link(it.address ?? it.bare, [it.address ?? it.bare], source);
  if (it.newline) return element("br");
  return it.escaped ?? ENTITIES[it.entity] ?? source;
}

// A run of marks closes the latest like it, or waits in `open` to be closed. Those that never are stay text.
function emphasise(nodes, open, marks, before, after) {
  const [mark] = marks;
  const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
  // Within a word, as in snake_case or 2*3*4, only a doubled star counts.
  if (isWord(before) && isWord(after) && !marks.startsWith("**")) return nodes.push(marks);
  let left = marks.length;
  for (let found; left && /\S/.test(before) && (found = open.findLastIndex((it) => it.mark === mark)) >= 0; ) {
    const { at } = open[found];
    const used = Math.min(left, nodes[at].length, 2);
    nodes.push(element(mark === "~" ? "del" : used === 2 ? "strong" : "em", nodes.splice(at + 1)));
    nodes[at] = nodes[at].slice(used);
    open.length = found + (nodes[at] ? 1 : 0);
    left -= used;
  }
  if (left && /\S/.test(after) && open.length < MAX_OPEN_MARKS) open.push({ mark, at: nodes.length });
  return nodes.push(mark.repeat(left));
}

export function inline(text) {
  const nodes = [];
  const open = [];
  let end = 0;
  for (const match of text.matchAll(SPANS)) {
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (!match.groups.marks) {
      nodes.push(span(match));
      continue;
    }
    const [before, after] = [text[match.index - 1] ?? " ", text[end] ?? " "];
    // Marks between a space or bracket and a word only open, so that they nest.
    const opensOnly = /[(["“]/.test(before) && /[\p{L}\p{N}]/u.test(after);
    emphasise(nodes, open, match[0].slice(0, 6), opensOnly ? " " : before, after);
    nodes.push(match[0].slice(6));
  }
  return [...nodes, text.slice(end)];
}

const KEYWORDS = `as async await bool break case catch class const continue def defer do done elif else enum except export
  extends false False fi finally fn for from func function if impl import in int interface lambda let match mut new nil
  None not null package private pub public raise return self static struct switch then this throw true True try type use
  using var void while with yield`.split(/\s+/).join("|");
const COMMENTS = [
  [/^(py|python|sh|bash|zsh|shell|ya?ml|toml|ruby|r|perl|cmake|dockerfile)$/i, /(?<!\S)#.*/],
  [/^(c|cpp|c\+\+|cs|csharp|java|[jt]sx?|javascript|typescript|json|go|rust|swift|kotlin|php)$/i, /\/\/.*|\/\*[^]*?(?:\*\/|$)/],
];
const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,500}"|(?<![&<])'(?:\\.|[^'\\\n]){0,500}'/;

/** Only what most languages share, and only in those whose comments are known. */
export function highlight(code, language) {
  const comment = COMMENTS.find(([names]) => names.test(language))?.[1];
  if (!comment) return [code];
  const tokens = new RegExp(
    `(?<comment>${comment.source})|(?<string>${STRING.source})|\\b(?<number>\\d[\\w.]*)|\\b(?<keyword>${KEYWORDS})\\b`, "g");
  const nodes = [];
  let end = 0;
  for (const { 0: token, index, groups } of code.matchAll(tokens)) {
    nodes.push(code.slice(end, index), element("span", [token], Object.keys(groups).find((kind) => groups[kind])));
    end = index + token.length;
  }
  return [...nodes, code.slice(end)];
}
