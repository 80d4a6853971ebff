"""Subclasses of decoder.py's classes, which add production features by calling their methods.

Generation -> CheckedGeneration -> AheadGeneration -> ExtendedGeneration
PromptLookupDecoder -> ExtendedDecoder, which runs an ExtendedGeneration for each reply
"""
