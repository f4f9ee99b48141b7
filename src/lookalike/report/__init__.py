"""Self-contained HTML pages: a version's report, and search results."""
