// Splits SQL into tokens with their offsets.

// A comment, a string literal, a quoted identifier, a number, a word or an operator.
const TOKEN_PATTERN =
  /--.*|\/\*[^]*?\*\/|'(?:[^']|'')*'|"(?:[^"]|"")*"|\d+\.\d+|[\p{L}\p{N}_]+|[<>!]=|<>|\|\||::|\S/gu;

/** Return the tokens of `sql`, except comments, as `{ text, start, end }`. `end` is exclusive. */
export function tokenize(sql) {
  const createToken = (match) => ({ text: match[0], start: match.index, end: match.index + match[0].length });
  return [...sql.matchAll(TOKEN_PATTERN)].map(createToken).filter((token) => !/^(--|\/\*)/.test(token.text));
}

/** Return `name` unquoted and in lower case. */
export const normalizeIdentifier = (name) => name.replace(/^"|"$/g, "").replaceAll('""', '"').toLowerCase();
/** Return the `[start, end]` offsets that cover the consecutive `tokens`. */
export const getSpan = (tokens) => [tokens[0].start, tokens.at(-1).end];
