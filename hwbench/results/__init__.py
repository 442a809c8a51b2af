"""What we store: results, and the JSON file that holds them. docs/results.md has the fields."""
