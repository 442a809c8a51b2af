"""Terminal, HTML, Markdown, CSV and JUnit, from results alone."""
