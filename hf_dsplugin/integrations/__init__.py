"""The only code that patches Transformers or uses its private names. tests/test_contracts.py pins each one."""
