"""How far an honest kernel may be from the reference, derived from the reference itself."""
