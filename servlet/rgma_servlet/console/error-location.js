// Locates the span of SQL that a query error refers to, by parsing the error message.

import { getSpan, normalizeIdentifier, tokenize } from "./sql-tokenizer.js";
import { locateTypeError } from "./type-errors.js";

const SYNTAX_ERROR_PATTERN = /^syntax error at line (\d+), column (\d+)/;
const UNCLOSED_QUOTE_PATTERN = /Missing . from \d+:(\d+)/;
const IDENTIFIER_PATTERNS = [
  /^there is no (?:column|table|function) (.+?)(?: in | that |;|$)/,
  /starts with SELECT, not `(.+?)`/,
  /^column (".+?") must appear in the GROUP BY/,
  /^Ambiguous reference to column name (".+?")/,
];
const LITERAL_PATTERNS = [/^Could not convert string '(.*)' to /, /^invalid \w+ field format: "(.*?)", /];

function findSpanEndingAt(sql, line, column) {
  const lines = sql.split("\n");
  // `column` counts code points, and refers to the last one of the token.
  const prefix = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column).join("")].join("\n");
  const token = tokenize(sql).find(({ end }) => end === prefix.length);
  return [token?.start ?? Math.max(prefix.length - 1, 0), prefix.length];
}

const findFirstCapture = (patterns, message) =>
  patterns.map((pattern) => pattern.exec(message)?.[1]).find((capture) => capture !== undefined);

function findIdentifierToken(tokens, name) {
  const names = [name, name.split(".").at(-1)].map(normalizeIdentifier);
  return tokens.find((token) => names.includes(normalizeIdentifier(token.text)));
}

/** Return whether the error's message contains a position in the submitted SQL. */
export const hasSqlPosition = ({ message }) =>
  SYNTAX_ERROR_PATTERN.test(message) || UNCLOSED_QUOTE_PATTERN.test(message);

/** Return the `[start, end]` offsets of the error in `sql`, or null if `message` does not determine them. */
export async function locateError(sql, { message }, signal) {
  const syntaxMatch = SYNTAX_ERROR_PATTERN.exec(message);
  if (syntaxMatch) return findSpanEndingAt(sql, Number(syntaxMatch[1]), Number(syntaxMatch[2]));
  const quoteMatch = UNCLOSED_QUOTE_PATTERN.exec(message);
  if (quoteMatch) return [[...sql].slice(0, Number(quoteMatch[1])).join("").length, sql.length];
  const tokens = tokenize(sql);
  const literal = findFirstCapture(LITERAL_PATTERNS, message)?.replaceAll("'", "''");
  const name = findFirstCapture(IDENTIFIER_PATTERNS, message);
  const token = name
    ? findIdentifierToken(tokens, name)
    : literal !== undefined && tokens.find(({ text }) => text === `'${literal}'`);
  if (token) return getSpan([token]);
  const snippet = /cannot use `(.+)`$/.exec(message)?.[1];
  if (snippet && sql.includes(snippet)) return [sql.indexOf(snippet), sql.indexOf(snippet) + snippet.length];
  return locateTypeError(tokens, message, signal);
}
