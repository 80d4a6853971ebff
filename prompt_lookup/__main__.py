"""`python -m prompt_lookup` is main.py."""

from prompt_lookup.main import main

main()
