"""The catalogue as the engine holds it: item codes, products and compiled rules."""
