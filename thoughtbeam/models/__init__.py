"""What the service knows about models: profiles, downloads, tokenizers, prompts and reasoning formats."""
