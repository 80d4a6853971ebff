"""Subclasses of decoder.py's classes, which add what daily use needs by calling its steps.

Generation -> CheckedGeneration -> AheadGeneration -> ExtendedGeneration
PromptLookupDecoder -> ExtendedDecoder, which runs an ExtendedGeneration for each reply
"""
