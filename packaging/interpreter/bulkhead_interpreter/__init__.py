"""The code interpreter of the template `code-interpreter-v1`. docs/code-interpreter.md has its protocol."""
