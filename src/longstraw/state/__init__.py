"""What a read keeps of its tokens: pages and gradient pages."""
