"""`moejax generate --input --output`: a file of prompts, and a resumable run over it."""
