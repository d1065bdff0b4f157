"""The protocol of secure aggregation (Bonawitz et al. 2017), between all sites of a cohort.

1. keys:   each site makes two key pairs, one to seal its shares and one to agree on masks.
2. shares: it splits its seed b_u and its mask key into Shamir shares, sealed for each peer.
3. mask:   it sends y_u = x_u + PRG(b_u) + Σ_v ±PRG(s_uv), where s_uv is agreed with the peer v.
4. unmask: it gives up its share of b_v for each survivor, and of the mask key for each dropout.
"""

__all__: list[str] = []
