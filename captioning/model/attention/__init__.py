"""Attention as three independent choices. Tensors in, tensors out.

    log_alpha = log_softmax(score(query, keys) + window(query, t))    where it would look
    pick      = readout(log_alpha, t)                                 what it takes
    context   = pick.read(values)                                     a weighted sum, or a gather

Shapes: B images, N captions, samples or beams of each, T words, L cells, D the cells' width,
H the state's width, V the vocabulary.
"""
