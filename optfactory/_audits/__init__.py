"""Checks that run while a model trains. An audit looks, warns or raises, and changes nothing."""
