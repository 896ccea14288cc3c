# A letter or a catalogue, or nothing, for each past customer.
name: win-back
goal: order
offers:
  - {name: letter, value: 40, cost: 0.7}
  - {name: catalogue, value: 40, cost: 1.6}
covariates:
  - {name: months_away, type: number}
  - {name: orders, type: number}
columns: {unit_id: customer}
