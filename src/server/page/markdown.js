// Sets off code, bold text and headings in a reply. All else, links and HTML too, stays as written.
import { element } from "./dom.js";

// A block that is still being written ends with the text.
const CODE_BLOCK = /\n*^ *```[^`\n]*\n([^]*?)(?:\n? *```$\n*|(?![^]))/m;
const SPAN = /`([^`\n]+)`|\B\*\*([^*\s][^*\n]*)\*\*|^#{1,6} (.+)/gm;

function proseNodes(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, 1: code, 2: bold, 3: heading, index } of text.matchAll(SPAN)) {
    const span = code ? element("code", {}, code) : element("b", {}, bold ?? heading);
    nodes.push(text.slice(end, index), span);
    end = index + whole.length;
  }
  return [...nodes, text.slice(end)].filter(Boolean);
}

export function markdownNodes(text) {
  const parts = text.split(CODE_BLOCK);  // prose and code in turn
  return parts.flatMap((part, index) => (index % 2 ? element("pre", {}, part) : proseNodes(part)));
}
