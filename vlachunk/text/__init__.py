"""Text on the speculative core: prompts, tokenizers, stop rules and text drafts."""
