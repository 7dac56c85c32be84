"""The only code that patches Transformers or overrides its private methods. tests/test_contracts.py pins them."""
