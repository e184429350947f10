"""Attacks that create victims on which to evaluate defences. No defence imports them."""
