"""What a read keeps of its tokens: pages, boundaries and their gradients, in tiers."""
