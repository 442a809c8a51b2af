"""Results as a web page, Markdown, CSV and JUnit XML."""
