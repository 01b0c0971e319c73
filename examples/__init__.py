"""Runnable examples. This file keeps an installed package called `examples` from hiding them."""
