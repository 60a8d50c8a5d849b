"""Joins the loader to training frameworks. Importing this package imports none of them."""
