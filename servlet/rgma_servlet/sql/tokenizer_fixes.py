"""Adjusts sqlglot's tokens so that it parses a query as DuckDB does."""

from collections.abc import Iterator
from itertools import pairwise

from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

# sqlglot must recognize these functions to generate their IGNORE NULLS or WITHIN GROUP.
_FUNCTIONS_WITH_MODIFIERS = {
    "first_value",
    "last_value",
    "nth_value",
    "lag",
    "lead",
    "percentile_cont",
    "percentile_disc",
}
# Keywords in sqlglot, but identifiers in DuckDB unless a parenthesis follows.
_NON_RESERVED_WORD_TEXT = """
    alter connect_by_root cube drop force grant if insert install list lock map nullable object partitioned_by regexp
    revoke rlike rollback rollup struct uncache xor
"""
_NON_RESERVED_WORDS = frozenset(_NON_RESERVED_WORD_TEXT.split())
_INTERVAL_VALUE_TOKENS = (
    TokenType.STRING,
    TokenType.NUMBER,
    TokenType.L_PAREN,
    TokenType.PLACEHOLDER,
    TokenType.PARAMETER,
)
_SENTINEL = Token(TokenType.SEMICOLON, ";")


def adjust_tokens(tokens: list[Token], sql: str) -> list[Token]:
    """Return the `tokens` of `sql`, adjusted for the parser. The tokens are modified in place."""
    _mark_identifiers(tokens, sql)
    _mark_calls_anonymous(tokens)
    return list(_number_placeholders(tokens))


def _mark_identifiers(tokens: list[Token], sql: str) -> None:
    for previous_token, token, next_token in zip([_SENTINEL, *tokens], tokens, [*tokens[1:], _SENTINEL], strict=False):
        word = sql[token.start : token.end + 1].lower()
        if word == "interval":
            is_cast_type = previous_token.token_type in (TokenType.ALIAS, TokenType.DCOLON)
            is_identifier = next_token.token_type not in _INTERVAL_VALUE_TOKENS and not is_cast_type
        elif word in ("range", "row"):
            is_identifier = next_token.token_type is TokenType.LT
        else:
            is_identifier = word in _NON_RESERVED_WORDS and next_token.token_type is not TokenType.L_PAREN
        if is_identifier:
            token.token_type = TokenType.IDENTIFIER


def _mark_calls_anonymous(tokens: list[Token]) -> None:
    """Make sqlglot preserve each call verbatim, because its translations can change the meaning of arguments."""
    call_stack = []
    for previous_token, token in pairwise([_SENTINEL, *tokens]):
        token.comments = []
        if token.token_type is TokenType.L_PAREN:
            call_stack.append(previous_token.text.lower())
        elif token.token_type is TokenType.R_PAREN and call_stack and call_stack.pop() not in _FUNCTIONS_WITH_MODIFIERS:
            token.comments = [exp.SQLGLOT_ANONYMOUS]


def _number_placeholders(tokens: list[Token]) -> Iterator[Token]:
    """Replace each ? with $1, $2, ..., because the syntax tree does not preserve source order."""
    placeholder_count = 0
    for token in tokens:
        if token.token_type is TokenType.PLACEHOLDER:
            placeholder_count += 1
            position = token.line, token.col, token.start, token.end
            yield Token(TokenType.PARAMETER, "$", *position)
            yield Token(TokenType.NUMBER, str(placeholder_count), *position)
        else:
            yield token
