known_failures:
  - case:
      - softmax[values=large|low]
      - softmax[special=huge|spread,only=x]
    kernel: unshifted
    status: failed
    reason: It subtracts no maximum, so a row's largest logit must lie within about ±80

  - case: softmax[dtype=bfloat16]
    kernel: ../my_softmax.py:softmax
    mode: sim
    device: minimal
    status: failed
    reason: The chip has no bfloat16
