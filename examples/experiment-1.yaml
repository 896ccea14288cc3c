# The dog-portraits experiment as a pre-registered study: a loss-matrix tree, and two contrasts.
name: experiment-1
goal: click
offers:
  - {name: giftcard, gross_profit: -0.84, lifetime_value: 2.0, info_value: 10}
  - {name: donation, gross_profit: -1.02, lifetime_value: 3.0, info_value: 10}
  - {name: plain, gross_profit: -0.175, lifetime_value: 4.0, info_value: 10}
cost: 0.004
covariates:
  - {name: age, levels: [25-34, 35-44], ordered: true}
  - {name: gender, levels: [female, male]}
  - {name: interest, levels: [charity, none]}
gamma: 0.2
batches: {size: 100000, count: 4}
window: 1h
model: cart
contrasts:
  - {offer: giftcard, baseline: plain}
  - {offer: donation, baseline: plain}
