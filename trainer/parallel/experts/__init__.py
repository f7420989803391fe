"""The moe stage's plugins: each rank holds some of a layer's experts, and the tokens travel to them."""
