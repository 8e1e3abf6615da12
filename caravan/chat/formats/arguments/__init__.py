"""The notations for a call's arguments. Each file has one notation's data, reader and grammar."""
