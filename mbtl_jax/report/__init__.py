"""Presentation of results: tables, figures, the HTML report, animations and progress."""
