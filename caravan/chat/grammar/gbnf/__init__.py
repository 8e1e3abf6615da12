"""Reads llama.cpp's GBNF, and writes it as Lark."""
