openapi: 3.0.3
info:
  title: Orders
  version: 1.0
servers:
  - url: https://orders.example.com:{port}/v2/
    variables:
      port:
        default: 8443
security:
  - staff: [orders.read]
paths:
  x-owner: sales
  /orders/{order.id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      operationId: getOrder
      summary: Read an order
      responses:
        200:
          description: The order
    delete:
      description: |
        Cancel an order,
        for good.
      security:
        - key: []
        - staff: [orders.write]
  /files/{+path}:
    get:
      operationId: getOrder
    put:
      servers:
        - url: https://uploads.example.com
  /graphql:
    post:
      operationId: query
components:
  securitySchemes:
    staff:
      type: oauth2
      flows:
        authorizationCode:
          authorizationUrl: https://login.example.com/authorize
          tokenUrl: /oauth/token
          scopes: {}
    key:
      type: apiKey
      in: header
      name: X-Api-Key
    cookie:
      type: apiKey
      in: cookie
      name: session
