"""Schemas, patterns and GBNF as the Lark grammars that llguidance enforces."""
